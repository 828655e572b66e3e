"""Reads and checks what a caller sends."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote_to_bytes

import msgspec
from litestar.params import HeaderParameter, Parameter

from sandlot_api.http.caller import AnyRequest, HttpRequest
from sandlot_api.http.open_requests import open_request_of
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, is_id

# With the limits on metadata, this keeps every event and order within the bus's 1 MiB.
MAX_ENV_BYTES = 128 * 1024
# Linux's limit for one argument or variable.
MAX_ARGUMENT_BYTES = 128 * 1024 - 1
# A buffered body is refused once it falls behind this rate by `BODY_TIMEOUT_S`.
MIN_BODY_BYTES_PER_S = 1024
BODY_TIMEOUT_S = 30

Wait = Annotated[
    float | None,
    Parameter(ge=0, le=wire.MAX_WAIT_S, description="Hold the answer for up to so many seconds."),
]
Limit = Annotated[int, Parameter(ge=1, le=1000)]
Port = Annotated[int, Parameter(ge=1, le=65535)]
IdempotencyKey = Annotated[
    str | None, HeaderParameter(name="Idempotency-Key", min_length=1, max_length=255)
]
LastEventId = Annotated[str | None, HeaderParameter(name="Last-Event-ID")]
Regions = Annotated[str | None, Parameter(description="`all`, or names with commas between.")]
MetadataFilter = Annotated[list[str] | None, Parameter(description="key=value; all must match.")]

NAME_RULE = "must be letters, digits, _, . and -, and begin with a letter or a digit"

_GUEST_PATHS = re.compile(rb"(^|&)(path|to)=[^&]*")

R = TypeVar("R", bound=msgspec.Struct)


def invalid(field: str, why: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{field}: {why}")


def command_id(text: str) -> str:
    if not is_id(text, Kind.COMMAND):
        raise RequestError(Code.NOT_FOUND, f"there is no command {text}")
    return text


def check_no_nul(request: AnyRequest) -> None:
    if "\0" in request.scope["path"]:
        raise invalid("the URL's path", "holds a NUL byte")


def check_target(request: HttpRequest) -> None:
    """Checks the URL.

    It refuses text that PostgreSQL could not store, and unknown query parameters, because a
    mistyped filter would match everything.
    """
    check_no_nul(request)
    if not (query := request.scope["query_string"]):
        return
    try:
        query.decode("ascii")
        # A guest's paths may be any bytes.
        unquote_to_bytes(_GUEST_PATHS.sub(b"", query)).decode()
    except UnicodeDecodeError:
        raise invalid("the URL's query", "must be percent-encoded UTF-8") from None
    arguments = request.route_handler.parsed_fn_signature.parameters
    elsewhere = {"request", "idempotency_key", "last_event_id", *request.path_params}
    # An argument such as `kinds` can have another name in the query, such as `kind`.
    known = {
        getattr(argument.kwarg_definition, "name", None) or name
        for name, argument in arguments.items()
        if name not in elsewhere
    }
    for name, value in request.query_params.multi_items():
        if name not in known:
            raise invalid(name, "unknown query parameter")
        if "\0" in value:
            raise invalid(name, "holds a NUL byte")


def validated(kind: type[R], **fields: object) -> R:
    """Builds a native request from an E2B one, with the same validation as for a request body."""
    return decode(msgspec.json.encode({k: v for k, v in fields.items() if v is not None}), kind)


async def read_body(request: HttpRequest, kind: type[R]) -> R:
    """Decodes the body as JSON, whatever its Content-Type. An empty body counts as `{}`."""
    return decode(await read_bytes(request), kind)


async def read_bytes(request: HttpRequest, most: int = wire.MAX_BODY_BYTES) -> bytes:
    too_large = RequestError(Code.TOO_LARGE, f"the body is over the limit of {most} bytes")
    if (request.content_length or 0) > most:
        raise too_large
    body, opened = bytearray(), open_request_of(request.scope)
    async for chunk in with_min_rate(request.stream()):
        body += chunk
        opened.buffer(len(chunk))
        if len(body) > most:
            raise too_large
    return bytes(body)


async def with_min_rate(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Passes the chunks on, and refuses a body that stalls or trickles."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + BODY_TIMEOUT_S
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(chunks, None)
        except TimeoutError:
            why = f"the body has stalled, or comes at under {MIN_BODY_BYTES_PER_S} bytes a second"
            raise RequestError(Code.REQUEST_TIMEOUT, why) from None
        if chunk is None:
            return
        deadline = min(deadline + len(chunk) / MIN_BODY_BYTES_PER_S, loop.time() + BODY_TIMEOUT_S)
        yield chunk


def decode(body: bytes, kind: type[R]) -> R:
    try:
        parsed = msgspec.json.decode(body or b"{}", type=kind)
    except msgspec.ValidationError as error:
        raise _validation_error(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid("the body", f"is not valid JSON ({error})") from None
    if b"\\u0000" in body:
        for field in kind.__struct_fields__:
            if field != "stdin" and _holds_nul(getattr(parsed, field)):
                raise invalid(field, "holds a NUL byte")
    return parsed


def check_name(field: str, name: str) -> None:
    try:
        msgspec.convert(name, wire.Name)
    except msgspec.ValidationError:
        raise invalid(field, f"{NAME_RULE}, up to 63 of them") from None


def check_target_id(target_id: str | None) -> None:
    """A name in its place would match nothing, and a caller who follows it would wait forever."""
    # The `dataref` of a change of configuration names the change itself.
    kinds = (
        Kind.SANDBOX,
        Kind.SNAPSHOT,
        Kind.TEMPLATE,
        Kind.VOLUME,
        Kind.BATCH,
        Kind.CHANGE,
        Kind.REPLICA,
    )
    if target_id is not None and not any(is_id(target_id, kind) for kind in kinds):
        raise invalid("target_id", "must be the id of a sandbox, snapshot, template or volume")


def check_env(env: dict[str, str], field: str = "env") -> None:
    for name in env:
        if not name or "=" in name:
            shown = name.partition("=")[0] + "=..." * bool(name)
            raise invalid(field, f"{shown!r} cannot be the name of a variable")
    if len(msgspec.json.encode(env)) > MAX_ENV_BYTES:
        raise invalid(field, f"is over the limit of {MAX_ENV_BYTES} bytes, as JSON")


def check_command(command: wire.RunCommand) -> None:
    given = (command.shell is not None) + (command.argv is not None)
    if command.pty and isinstance(command.stdin, str):
        raise invalid("stdin", "does not go with pty; send the input once the command runs")
    if given > 1 or not (given or command.pty):
        raise invalid("shell, argv", "give exactly one of them")
    for field in ("cwd", "user", "env", "pty"):
        if command.session and getattr(command, field):
            why = "a session has its own folder, user and variables, and no terminal"
            raise invalid(field, f"does not go with session; {why}")
    if command.session and command.service:
        raise invalid("service", "does not go with session; a session's shell is the sandbox's")
    if command.argv and not command.argv[0]:
        raise invalid("argv", "the program's name is empty")
    field = "argv" if command.argv else "shell"
    for argument in command.argv or [command.shell or ""]:
        if len(argument.encode()) > MAX_ARGUMENT_BYTES:
            raise invalid(field, f"a string is over the limit of {MAX_ARGUMENT_BYTES} bytes")
    check_env(command.env)


def parse_metadata_filter(pairs: list[str] | None) -> dict[str, str]:
    wanted: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise invalid("metadata", f"{pair!r} is not of the form key=value")
        if wanted.setdefault(key, value) != value:
            raise invalid("metadata", f"the key {key!r} is given two values")
    return wanted


def _validation_error(message: str) -> RequestError:
    """Rewords a msgspec error so that it begins with the field, as our other errors do."""
    why, _, place = message.replace("`", "").partition(" - at ")
    if "matching regex" in why:
        why = NAME_RULE
    return invalid(place.replace("$.", "") or "the body", why[:1].lower() + why[1:])


def _holds_nul(value: Any) -> bool:
    if isinstance(value, msgspec.Struct):
        return _holds_nul(list(msgspec.structs.astuple(value)))
    if isinstance(value, dict):
        return _holds_nul([*value, *value.values()])
    if isinstance(value, list):
        return any(_holds_nul(item) for item in value)
    return isinstance(value, str) and "\0" in value
