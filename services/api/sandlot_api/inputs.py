"""Reads and checks what a caller sends."""

import re
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote_to_bytes

import msgspec
from litestar.params import HeaderParameter, Parameter

from sandlot_api.caller import AnyRequest, HttpRequest
from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.ids import Kind, is_id

# With the limits on metadata, this keeps every event and order within the bus's 1 MiB.
MAX_ENV_BYTES = 128 * 1024
# Linux's limit for one argument or variable.
MAX_ARGUMENT_BYTES = 128 * 1024 - 1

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


def invalid(field: str, why: str) -> Refusal:
    return Refusal(Code.INVALID_REQUEST, f"{field}: {why}")


def command_id(text: str) -> str:
    if not is_id(text, Kind.COMMAND):
        raise Refusal(Code.NOT_FOUND, f"there is no command {text}")
    return text


def check_no_nul(request: AnyRequest) -> None:
    if "\0" in request.scope["path"]:
        raise invalid("the URL's path", "holds a NUL byte")


def check_target(request: HttpRequest) -> None:
    """Refuses what PostgreSQL could not store, and a mistyped filter that would match all."""
    check_no_nul(request)
    if not (query := request.scope["query_string"]):
        return
    try:
        query.decode("ascii")
        # A guest's paths may be any bytes.
        unquote_to_bytes(_GUEST_PATHS.sub(b"", query)).decode()
    except UnicodeDecodeError:
        raise invalid("the URL's query", "must be percent-encoded UTF-8") from None
    arguments = request.route_handler.parsed_fn_signature.parameters.keys()
    elsewhere = {"request", "idempotency_key", "last_event_id", *request.path_params}
    known = {"state" if name == "states" else name for name in arguments - elsewhere}
    for name, value in request.query_params.multi_items():
        if name not in known:
            raise invalid(name, "unknown query parameter")
        if "\0" in value:
            raise invalid(name, "holds a NUL byte")


def native(kind: type[R], **fields: object) -> R:
    """A request that another dialect has led to, with the checks of one that was sent."""
    return decode(msgspec.json.encode({k: v for k, v in fields.items() if v is not None}), kind)


async def read_body(request: HttpRequest, kind: type[R]) -> R:
    """The JSON body, whatever its Content-Type. An empty one counts as `{}`."""
    return decode(await read_bytes(request), kind)


async def read_bytes(request: HttpRequest, most: int = wire.MAX_BODY_BYTES) -> bytes:
    too_large = Refusal(Code.TOO_LARGE, f"the body is over the limit of {most} bytes")
    if (request.content_length or 0) > most:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise too_large
    return bytes(body)


def decode(body: bytes, kind: type[R]) -> R:
    try:
        parsed = msgspec.json.decode(body or b"{}", type=kind)
    except msgspec.ValidationError as error:
        raise _misfit(str(error)) from None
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


def check_env(env: dict[str, str], field: str = "env") -> None:
    for name in env:
        if not name or "=" in name:
            raise invalid(field, f"{name!r} cannot be the name of a variable")
    if len(msgspec.json.encode(env)) > MAX_ENV_BYTES:
        raise invalid(field, f"is over the limit of {MAX_ENV_BYTES} bytes, as JSON")


def check_command(command: wire.RunCommand) -> None:
    given = (command.shell is not None) + (command.argv is not None)
    if command.pty and isinstance(command.stdin, str):
        raise invalid("stdin", "does not go with pty; send the input once the command runs")
    if given > 1 or not (given or command.pty):
        raise invalid("shell, argv", "give exactly one of them")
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


def _misfit(complaint: str) -> Refusal:
    """msgspec ends its complaint with the place; ours begin with it."""
    why, _, place = complaint.replace("`", "").partition(" - at ")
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
