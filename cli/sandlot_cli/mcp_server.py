"""Sandboxes as tools for a model. Their docstrings are what the model reads."""

import functools
import io
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.mcpserver.utilities.types import Image
from mcp.types import ToolAnnotations
from pydantic import Field

from sandlot import AsyncClient, AsyncOutputStream, AsyncSandbox, SandlotError
from sandlot.options import CreateOptions

# About 4,000 tokens.
MOST_BYTES = 16_000
_MOST_LISTED = 50
_MOST_IMAGES = 8
# Some models' APIs refuse an image that is over 5 MB as base64.
_MOST_IMAGE_BYTES = 3_500_000

_Timeout = Annotated[float, Field(gt=0, le=3600)]
_Tool = Callable[..., Awaitable[object]]


class Tools:
    """The MCP tools. The user sets `options`, so a model cannot give itself network access."""

    def __init__(self, client: AsyncClient, template: str, options: CreateOptions) -> None:
        self._client = client
        self._template = template
        self._options = options
        self._label = options.get("metadata") or {}

    async def create_sandbox(self, name: str | None = None, snapshot_id: str | None = None) -> str:
        """Start a Linux microVM, new or from a snapshot, and get its id. Delete it when done."""
        options, template = self._options | {"name": name}, [self._template]
        if snapshot_id:
            snapshot = await self._client.snapshot(snapshot_id)
            if snapshot.sandbox_id is None:
                raise ToolError(f"{snapshot_id} was not made through these tools")
            await self._owned_sandbox(snapshot.sandbox_id)
            options["snapshot_id"], template = snapshot.id, []
        return (await AsyncSandbox.create(*template, client=self._client, **options)).id

    async def list_sandboxes(self) -> str:
        """List the newest sandboxes: id, state and name."""
        found = await self._client.sandboxes(metadata=self._label, limit=_MOST_LISTED)
        return "\n".join(f"{e.id} {e.state} {e.name or ''}".strip() for e in found) or "none"

    async def run_command(
        self,
        sandbox: str,
        command: str,
        cwd: str | None = None,
        timeout_s: _Timeout = 120,
        session: str | None = None,
        service: str | None = None,
    ) -> str:
        """Run a shell command and wait for it. Of long output you get the start and the end.

        Files stay between calls; variables and the working directory stay only in a `session`.
        In a sandbox with a Compose project, `service` runs it in that service's container.
        """
        box, shown = (
            await self._owned_sandbox(sandbox),
            {"stdout": _HeadAndTail(), "stderr": _HeadAndTail()},
        )
        output = box.stream(command, cwd=cwd, timeout_s=timeout_s, session=session, service=service)
        async with output:
            await _read(output, shown)
        ending = f"exit code {output.exit_code} ({output.outcome})"
        return "\n".join([ending, *_describe(output, shown)])

    async def create_session(self, sandbox: str, cwd: str | None = None) -> str:
        """Start a shell that keeps its directory, variables and functions, and get its id.

        Pass that to run_command as `session`. The command `exit` ends it.
        """
        return (await (await self._owned_sandbox(sandbox)).session(cwd=cwd)).id

    async def run_code(
        self, sandbox: str, code: str, timeout_s: _Timeout = 120
    ) -> list[str | Image]:
        """Run Python as a notebook's cell. Variables stay between calls, also after a timeout.

        You get what it printed, the value of its last expression, and its plots as images.
        """
        box = await self._owned_sandbox(sandbox)
        shown = {name: _HeadAndTail() for name in ("stdout", "stderr", "results", "error")}
        async with box.stream_code(code, timeout_s=timeout_s) as output:
            await _read(output, shown)
        results, images = output.results, []
        for each in results:
            shown["results"].add(f"{each.text or ''}\n".encode())
            if data := each.png or each.jpeg:
                images.append((data, "png" if each.png else "jpeg"))
        if error := output.error:
            shown["error"].add((error.traceback or f"{error.name}: {error.message}").encode())
        kept = [each for each in images if len(each[0]) <= _MOST_IMAGE_BYTES][:_MOST_IMAGES]
        lines = [] if output.outcome == "exited" else [f"the cell ended as {output.outcome}"]
        lines += _describe(output, shown)
        if left_out := len(images) - len(kept):
            lines.append(f"{left_out} images were left out; show fewer or smaller ones")
        text = "\n".join(lines) or "the cell ran, and showed nothing"
        return [text, *(Image(data=data, format=kind) for data, kind in kept)]

    async def read_file(
        self,
        sandbox: str,
        path: str,
        offset: Annotated[int, Field(ge=0)] = 0,
        service: str | None = None,
    ) -> str:
        """Read a text file from a byte offset. If there is more, the answer says where to go on."""
        box, window = await self._owned_sandbox(sandbox), _Window(offset)
        with suppress(_Full):
            await box.files.download(path, window, service=service)
        data = window.getvalue()
        if b"\0" in data:
            raise ToolError(f"{path} is not text; look at it with run_command")
        if len(data) <= MOST_BYTES:
            return data.decode(errors="replace")
        # Do not cut in the middle of a UTF-8 character.
        end = next(
            (n for n in range(MOST_BYTES, MOST_BYTES - 4, -1) if data[n] >> 6 != 2), MOST_BYTES
        )
        return f"{data[:end].decode(errors='replace')}\n[more follows from offset={offset + end}]"

    async def write_file(
        self, sandbox: str, path: str, content: str, service: str | None = None
    ) -> str:
        """Create or replace a text file, and any missing folders."""
        box = await self._owned_sandbox(sandbox)
        written = await box.files.write(path, content, service=service)
        return f"wrote {written.size_bytes} bytes to {written.path}"

    async def snapshot_sandbox(self, sandbox: str, name: str | None = None) -> str:
        """Save files, memory and processes, and get an id that create_sandbox can start from."""
        return (await (await self._owned_sandbox(sandbox)).snapshot(name)).id

    async def delete_sandbox(self, sandbox: str) -> str:
        """Destroy a sandbox with its files. Its snapshots stay."""
        await (box := await self._owned_sandbox(sandbox)).delete()
        return f"deleted {box.id}"

    async def _owned_sandbox(self, reference: str) -> AsyncSandbox:
        info = await AsyncSandbox(reference, self._client).info()
        if not self._label.items() <= info.metadata.items():
            raise ToolError(f"{reference} was not made through these tools")
        # Address it by id, because its name may go to another sandbox after the check.
        return AsyncSandbox(info.id, self._client)


def build_server(tools: Tools) -> MCPServer[Any]:
    server: MCPServer[Any] = MCPServer("sandlot", log_level="WARNING")
    reads, adds = ToolAnnotations(read_only_hint=True), ToolAnnotations(destructive_hint=False)
    hints: dict[_Tool, ToolAnnotations | None] = {
        tools.create_sandbox: adds,
        tools.list_sandboxes: reads,
        tools.run_command: None,
        tools.create_session: adds,
        tools.run_code: None,
        tools.read_file: reads,
        tools.write_file: None,
        tools.snapshot_sandbox: adds,
        tools.delete_sandbox: None,
    }
    for tool, hint in hints.items():
        server.tool(annotations=hint, structured_output=False)(_with_tool_errors(tool))
    return server


def _with_tool_errors(tool: _Tool) -> _Tool:
    """Turns the SDK's errors into `ToolError`, the only kind that the server shows the model."""

    @functools.wraps(tool)
    async def call(**arguments: object) -> object:
        try:
            return await tool(**arguments)
        except SandlotError as error:
            raise ToolError(error.message[:MOST_BYTES]) from None

    return call


class _HeadAndTail:
    """The start and the end of a stream, or of another text that may be long."""

    _EACH = MOST_BYTES // 4

    def __init__(self) -> None:
        self._head, self._tail, self._size = b"", b"", 0

    def add(self, data: bytes) -> None:
        room = self._EACH - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-self._EACH :]
        self._size += len(data)

    def __str__(self) -> str:
        left_out = self._size - len(self._head) - len(self._tail)
        middle = f"\n[{left_out} bytes left out]\n".encode() if left_out else b""
        return (self._head + middle + self._tail).decode(errors="replace")


async def _read(output: AsyncOutputStream, shown: dict[str, _HeadAndTail]) -> None:
    try:
        async for piece in output:
            shown[piece.stream].add(piece.data)
    except BaseException:
        await output.abandon()
        raise


def _describe(output: AsyncOutputStream, shown: dict[str, _HeadAndTail]) -> list[str]:
    lines = [f"{name}:\n{text}" for name, ends in shown.items() if (text := str(ends))]
    if output.truncated:
        lines.append("some output was lost")
    if output.output_open:
        lines.append("a background process still holds the output; redirect it to keep it")
    return lines + [f"the network policy denied {each.host}" for each in output.denied[:10]]


class _Full(Exception):
    pass


class _Window(io.BytesIO):
    """Keeps a little more than `MOST_BYTES` from an offset, and then ends the download."""

    def __init__(self, offset: int) -> None:
        super().__init__()
        self._to_skip = offset

    def write(self, data: Any) -> int:
        super().write(data[self._to_skip :][: MOST_BYTES + 1 - self.tell()])
        self._to_skip = max(self._to_skip - len(data), 0)
        if self.tell() > MOST_BYTES:
            raise _Full
        return len(data)
