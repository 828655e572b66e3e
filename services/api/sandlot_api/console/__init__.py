"""Serves the web console: the static files in this package."""

from functools import cache
from importlib import resources

from litestar import Response, get

from sandlot_shared.domain.errors import Code, RequestError

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
# Strict, because the page holds an API key and shows text that guests wrote.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@get(["/", "/console/{name:str}"])
async def console_file(name: str = "index.html") -> Response[bytes]:
    if name not in _files():
        raise RequestError(Code.NOT_FOUND, "the console has no such file")
    return Response(_files()[name], media_type=_MEDIA_TYPES[_suffix(name)], headers=_HEADERS)


@cache
def _files() -> dict[str, bytes]:
    beside = resources.files(__name__).iterdir()
    return {each.name: each.read_bytes() for each in beside if _suffix(each.name) in _MEDIA_TYPES}


def _suffix(name: str) -> str:
    return name.rpartition(".")[2]


ROUTES = [console_file]
