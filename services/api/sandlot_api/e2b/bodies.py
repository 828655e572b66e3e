"""Reads E2B's JSON bodies, and writes its pages."""

from typing import Annotated, Any, TypeVar

import msgspec
from litestar import Response
from litestar.params import Parameter, QueryParameter

from sandlot_api.e2b.errors import unsupported
from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest

Limit = Annotated[int, Parameter(ge=1, le=100)]
NextToken = Annotated[str | None, QueryParameter(name="nextToken")]
Json = dict[str, Any]


class Body(msgspec.Struct, rename="camel", kw_only=True):
    pass


B = TypeVar("B", bound=Body)


async def read(request: HttpRequest, kind: type[B]) -> B:
    return decode(await inputs.read_bytes(request), kind)


def decode(data: bytes, kind: type[B]) -> B:
    body = inputs.decode(data, kind)
    _refuse_unknown(msgspec.json.decode(data or b"{}"), body, "")
    return body


def page(items: list[Json], next_token: str | None) -> Response[list[Json]]:
    return Response(items, headers={"X-Next-Token": next_token} if next_token else {})


def _refuse_unknown(sent: Any, read: object, place: str) -> None:
    """Refuses fields that we do not support.

    Empty or false ones are allowed: they ask for nothing, and a newer SDK may send them.
    """
    if isinstance(read, msgspec.Struct):
        known = dict(zip(read.__struct_encode_fields__, read.__struct_fields__, strict=True))
        for key, value in sent.items():
            if key in known:
                _refuse_unknown(value, getattr(read, known[key]), f"{place}{key}.")
            elif value or type(value) in (int, float):
                raise unsupported(f"the option {place}{key}")
    elif isinstance(read, list):
        for each_sent, each_read in zip(sent, read, strict=True):
            _refuse_unknown(each_sent, each_read, place)
    elif isinstance(read, dict):
        for key, each_read in read.items():
            _refuse_unknown(sent[key], each_read, f"{place}{key}.")
