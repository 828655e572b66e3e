"""What the OpenAPI document needs beyond the routes' signatures."""

import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec
from litestar import Litestar
from litestar.openapi import OpenAPIConfig
from litestar.openapi.spec import (
    Components,
    OpenAPIMediaType,
    OpenAPIType,
    Operation,
    Reference,
    RequestBody,
    Schema,
    SecurityScheme,
)

from sandlot_api.http import schemas
from sandlot_api.http.problems import MEDIA_TYPE as PROBLEM
from sandlot_api.http.sse import MEDIA_TYPE as EVENT_STREAM
from sandlot_shared.protocol import wire

BYTES = "application/octet-stream"
# The key in a router's `opt` that tells its operations' ids from another's with the same handlers.
ID_SUFFIX = "operation_id_suffix"
# Litestar names a generic type after its argument's module, which would show in generated clients.
_PAGE_NAME = re.compile(r"Page_[\w.]+\.(\w+)_")
_EVENT = {
    "description": "Each event of the stream. Its `data` is JSON.",
    "type": "object",
    "properties": {field: {"type": "string"} for field in ("event", "id", "data")},
}

CONFIG = OpenAPIConfig(
    title="Sandlot",
    version=version("sandlot"),
    components=Components(security_schemes={"key": SecurityScheme(type="http", scheme="bearer")}),
    security=[{"key": []}],
    use_handler_docstrings=True,
    operation_id_creator=lambda handler, *_: handler.handler_name + handler.opt.get(ID_SUFFIX, ""),
)

_described: list[type] = [wire.Problem]


def takes(kind: type) -> type[Operation]:
    """Documents a body that the route reads by itself."""
    if kind is bytes:
        content = {BYTES: OpenAPIMediaType(Schema(type=OpenAPIType.STRING))}
    else:
        _described.append(kind)
        reference = Reference(schemas.REFERENCE.format(name=kind.__name__))
        content = {"application/json": OpenAPIMediaType(reference)}

    @dataclass
    class WithBody(Operation):
        def __post_init__(self) -> None:
            self.request_body = RequestBody(content)

    return WithBody


def document(app: Litestar) -> dict[str, Any]:
    text = msgspec.json.encode(app.openapi_schema.to_schema()).decode()
    described: dict[str, Any] = msgspec.json.decode(_PAGE_NAME.sub(r"\1Page", text))
    schemas.complete(described["components"]["schemas"], _described)
    problem = {
        "description": "A refusal; `code` says which.",
        "content": {PROBLEM: {"schema": schemas.reference("Problem")}},
    }
    for methods in described["paths"].values():
        for operation in methods.values():
            responses = operation["responses"]
            responses.pop("400", None)
            responses["default"] = problem
            for response in responses.values():
                if EVENT_STREAM in response.get("content", {}):
                    response["content"][EVENT_STREAM] = {"schema": _EVENT}
            if "202" in responses:
                responses["200"] = responses["202"] | {"description": "With `wait`: it has ended."}
    return described
