"""Serves the web console: the static files in this package, and the libraries in `vendor/`."""

import base64
import hashlib
import re
from functools import cache
from pathlib import Path

from litestar import Response, get

from sandlot_shared.domain.errors import Code, RequestError

_FOLDER = Path(__file__).parent
_PAGE = "/index.html"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}


@get(["/", "/console/{name:path}"])
async def console_file(name: str = _PAGE) -> Response[bytes]:
    if name not in _files():
        raise RequestError(Code.NOT_FOUND, "the console has no such file")
    return Response(_files()[name], media_type=_MEDIA_TYPES[Path(name).suffix], headers=_headers())


@cache
def _files() -> dict[str, bytes]:
    if not (_FOLDER / "vendor").is_dir():
        why = "the console's libraries are missing; install this checkout again with pip"
        raise RequestError(Code.UNAVAILABLE, why)
    found = (each for each in _FOLDER.rglob("*") if each.suffix in _MEDIA_TYPES)
    return {f"/{each.relative_to(_FOLDER)}": each.read_bytes() for each in found}


@cache
def _headers() -> dict[str, str]:
    """Strict, because the page holds an API key and shows text that guests wrote."""
    # A browser hashes an inline script after it has turned each CRLF into LF, as `read_text` does.
    page = (_FOLDER / "index.html").read_text("utf-8")
    inline = re.findall(r"<script[^>]*>([^<]+)</script>", page)
    digests = (base64.b64encode(hashlib.sha256(each.encode()).digest()) for each in inline)
    hashes = " ".join(f"'sha256-{each.decode()}'" for each in digests)
    return {
        "Content-Security-Policy": (
            f"default-src 'none'; script-src 'self' {hashes}; style-src 'self'; img-src 'self'; "
            "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'; "
            "require-trusted-types-for 'script'"
        ),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }


ROUTES = [console_file]
