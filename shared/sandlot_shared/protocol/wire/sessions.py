"""Sessions, and the code interpreter's contexts and cells."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from sandlot_shared.protocol.wire.base import Env, Name, Request, Seconds
from sandlot_shared.protocol.wire.inside import MAX_PATH_BYTES, Command

DEFAULT_CONTEXT = "default"


class CreateContext(Request, kw_only=True):
    name: Annotated[Name | None, Meta(description="It can be used in place of the id.")] = None
    cwd: Annotated[str, Meta(max_length=MAX_PATH_BYTES)] | None = None
    user: Annotated[str, Meta(max_length=255)] | None = None


class CreateSession(CreateContext, kw_only=True):
    env: Env = {}


class SessionInfo(Struct, kw_only=True):
    """A session or a context."""

    id: str
    name: str | None
    user: str
    cwd: Annotated[str | None, Meta(description="Its present working folder.")]
    command_id: Annotated[str | None, Meta(description="The command or cell that it runs.")]
    ended: Annotated[str | None, Meta(description="Why its shell or kernel has gone.")]


class RunCode(Request, kw_only=True):
    code: str
    context: Annotated[Name, Meta(description="A context's id or name.")] = DEFAULT_CONTEXT
    env: Annotated[Env, Meta(description="For this cell alone.")] = {}
    timeout_s: Seconds | None = None


class Table(Struct, kw_only=True):
    """A DataFrame. `index` has each row's label. A large one has only its first rows."""

    columns: list[str]
    index: list[Any]
    rows: list[list[Any]]
    total_rows: int


class CellResult(Struct, kw_only=True):
    """One value that a cell displayed, in each format that it has. JSON holds bytes as base64."""

    is_main: Annotated[bool, Meta(description="It is the value of the last expression.")] = False
    text: str | None = None
    table: Table | None = None
    json: Any = None
    png: bytes | None = None
    jpeg: bytes | None = None
    svg: str | None = None
    pdf: bytes | None = None
    html: str | None = None
    markdown: str | None = None
    latex: str | None = None
    extra: Annotated[dict[str, Any], Meta(description="Other formats, by media type.")] = {}


class CellError(Struct):
    """`name` is the exception's class, or else `KernelDied`, `NotRun` or `Stopped`."""

    name: str
    message: str
    traceback: str = ""


class CellResults(Struct, kw_only=True):
    """The server-sent event `results`, which comes just before a cell's `exit`."""

    results: list[CellResult] = []
    error: CellError | None = None
    execution_count: int | None = None


class Cell(Command, kw_only=True):
    """A cell is a command, with results. `exit_code` is 1 after an exception."""

    results: list[CellResult] = []
    error: CellError | None = None
    execution_count: int | None = None
