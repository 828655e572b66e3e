"""The calls that a build makes to the agent in its VM."""

import secrets
import stat
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from pathlib import Path
from signal import SIGKILL
from typing import Any

from sandlot_shared.domain.errors import Cause, Code, Failed, RequestError
from sandlot_shared.protocol import calls
from sandlot_worker.agent import AgentClient
from sandlot_worker.agent.client import Pieces
from sandlot_worker.builds.log import BuildLog
from sandlot_worker.microvm.host.blocking import in_thread

_MAX_TABLE_BYTES = 1024 * 1024
_INPUT_BYTES = 512 * 1024


class Guest:
    def __init__(self, agent: AgentClient) -> None:
        self._agent = agent

    async def output(
        self, *argv: str, stdin: bytes | None = None, timeout_s: float | None = None
    ) -> bytes:
        """Runs one of our own commands as root, and returns its output. Raises `Failed`."""
        call = calls.StartCommand(
            f"build-{secrets.token_hex(8)}",
            "",
            argv=list(argv),
            user="root",
            stdin=stdin,
            timeout_s=timeout_s,
            attach=True,
        )
        return await _output_of(self._agent.call(call))

    async def shell(
        self, script: str, *args: str, stdin: bytes | None = None, timeout_s: float | None = None
    ) -> bytes:
        return await self.output("sh", "-ec", script, "sh", *args, stdin=stdin, timeout_s=timeout_s)

    async def feed(self, script: str, file: Path, user: str = "root") -> bytes:
        """As `shell`, with a file of the worker's as the input."""
        argv, command_id = ["sh", "-ec", script], f"build-{secrets.token_hex(8)}"
        await self.call(calls.StartCommand(command_id, "", argv=argv, user=user, open_input=True))
        try:
            with file.open("rb") as source:
                while data := await in_thread(source.read, _INPUT_BYTES):
                    await self.call(calls.SendInput(command_id, str(source.tell()), data))
            await self.call(calls.SendInput(command_id, "end", b"", is_last=True))
        except RequestError as refusal:
            # If the script has ended early, its exit says why.
            if refusal.code != Code.INPUT_CLOSED:
                raise
        return await _output_of(self._agent.call(calls.AttachCommand(command_id)))

    async def write_files(self, files: Mapping[str, bytes]) -> None:
        """Only root can read them."""
        pieces: list[bytes | calls.Entry] = []
        for path, content in files.items():
            entry = calls.Entry(path[1:].encode(), stat.S_IFREG | 0o600, len(content), time.time())
            pieces += [entry, content]
        await self.write_tree(iter(pieces))

    async def make_folder(self, path: str, owner: str) -> None:
        """An existing folder keeps its owner."""
        if not await self.is_folder(path):
            ids = await self.resolve_owner(owner, own_group=True)
            await self.write_tree(iter([new_folder(path, ids)]))

    async def run(self, log: BuildLog | None, **options: Any) -> calls.Exit:
        call = calls.StartCommand(f"build-{secrets.token_hex(8)}", "", attach=True, **options)
        end = await follow(self._agent.call(call), log)
        # Kill what the step left running. A cached step leaves no processes, and both must give the
        # same result.
        await self.call(calls.SignalCommand(call.id, int(SIGKILL)))
        return end

    async def call(self, call: calls.Call, pieces: Pieces | None = None) -> list[calls.Answer]:
        return [answer async for answer in self._agent.call(call, pieces)]

    async def write_tree(self, pieces: Iterator[bytes | calls.Entry]) -> None:
        async def read() -> Pieces:
            while (piece := await in_thread(next, pieces, None)) is not None:
                yield piece

        await self.call(calls.WriteTree(b"/", "root"), read())

    async def is_folder(self, path: str) -> bool:
        try:
            return bool(await self.call(calls.StatFile(f"{path}/".encode(), "root")))
        except RequestError as refusal:
            if refusal.code != Code.FILE_NOT_FOUND:
                raise
            return False

    async def resolve_owner(self, owner: str, *, own_group: bool) -> tuple[int, int]:
        """The uid and gid of `user[:group]`.

        Without a group, the gid is the user's own group if `own_group`. Otherwise it equals the
        uid, as with Docker's --chown.
        """
        user, _, group = owner.partition(":")
        uid, *rest = await self._look_up_ids("passwd", user)
        if group:
            return uid, (await self._look_up_ids("group", group))[0]
        return uid, rest[0] if rest and own_group else uid

    async def _look_up_ids(self, table: str, name: str) -> list[int]:
        if name == "root" or (name.isdecimal() and int(name) < 2**32):
            return [0 if name == "root" else int(name)]
        text = await self.read(f"/etc/{table}".encode())
        for row in (line.split(b":") for line in text.splitlines()):
            if row[0] == name.encode() and row[2:] and row[2].isdigit():
                return [int(field[:10]) % 2**32 for field in row[2:4] if field.isdigit()]
        raise Failed(Cause.BUILD_FAILED, f"/etc/{table} has no {name}")

    async def read(self, path: bytes) -> bytes:
        """Returns the file's content, or no bytes if there is no such file to read."""
        text = b""
        try:
            async with aclosing(self._agent.call(calls.ReadFile(path, "root"))) as answers:
                async for answer in answers:
                    if len(text := text + getattr(answer, "data", b"")) > _MAX_TABLE_BYTES:
                        break
        except RequestError as refusal:
            if refusal.code == Code.GUEST_ERROR:
                raise
        return text


async def _output_of(answers: AsyncGenerator[calls.Answer, None]) -> bytes:
    written = {"stdout": b"", "stderr": b""}
    async with aclosing(answers):
        while not isinstance(answer := await anext(answers), calls.Exit):
            if isinstance(answer, calls.Output):
                both = written[answer.stream] + answer.data
                written[answer.stream] = both[-_MAX_TABLE_BYTES:]
    if answer.exit_code != 0:
        text = (written["stderr"] or written["stdout"])[-500:].decode(errors="replace")
        why = text.replace("\0", "").strip() or answer.outcome.replace("_", " ")
        if "No space left on device" in why:
            why = "it is larger than the disk; give a larger disk_mib"
        raise Failed(Cause.BUILD_FAILED, why)
    return written["stdout"]


def new_folder(path: str, owner: tuple[int, int]) -> calls.Entry:
    return calls.Entry(path.strip("/").encode(), stat.S_IFDIR | 0o755, 0, time.time(), b"", *owner)


async def follow(answers: AsyncGenerator[calls.Answer, None], log: BuildLog | None) -> calls.Exit:
    async with aclosing(answers):
        while not isinstance(answer := await anext(answers), calls.Exit):
            if log and isinstance(answer, calls.Output):
                log.write(answer.data)
    return answer
