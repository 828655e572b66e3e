"""Runs a build's actions in the guest, through its agent."""

import asyncio
import itertools
import secrets
import stat
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from typing import Any

from sandlot_guest.protocol import DEFAULTS_FILE, DEFAULTS_FORMAT, pack_defaults
from sandlot_shared.domain.errors import Cause, Code, Failed, RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_worker.agent import AgentClient
from sandlot_worker.agent.client import Pieces
from sandlot_worker.builds import plan
from sandlot_worker.builds.context import Context
from sandlot_worker.builds.log import BuildLog
from sandlot_worker.microvm.host.blocking import in_thread

_MAX_TABLE_BYTES = 1024 * 1024
_MIN_PROBE_DELAY_S, _MAX_PROBE_DELAY_S = 0.5, 5
# The `ready` probe competes with `start` for the CPU. Resting nine times as long as a probe took
# keeps it to about a tenth.
_DELAY_PER_PROBE_TIME = 9
_SIGKILL = 9


class StepExecutor:
    def __init__(self, agent: AgentClient, log: BuildLog, context: Context | None) -> None:
        self._agent = agent
        self._log = log
        self._context = context

    async def execute(self, action: plan.Action) -> None:
        match action:
            case plan.Run():
                options = {"user": action.user, "cwd": action.cwd, "env": action.env}
                end = await self._run(self._log, argv=action.argv, **options)
                if end.exit_code:
                    how = "ran out of memory" if end.outcome == "out_of_memory" else "exited"
                    raise Failed(Cause.BUILD_FAILED, f"it {how} with {end.exit_code}")
            case plan.MakeFolder() if not await self._is_folder(action.path):
                owner = await self._resolve_owner(action.owner, own_group=True)
                await self._write_tree(iter([_new_folder(action.path, owner)]))
            case plan.Copy():
                assert self._context is not None
                exists = await self._is_folder(action.destination)
                into = exists or action.destination.endswith(("/", "/."))
                chosen = await in_thread(self._context.chosen, action, into)
                # An existing folder keeps its mode and its owner.
                chosen = [each for each in chosen if not (exists and each[0] == action.destination)]
                owner = await self._resolve_owner(action.owner or "0", own_group=False)
                pieces = self._context.pieces(chosen, action.mode, owner)
                folder = action.destination.removesuffix("/.").rstrip("/")
                if not exists and any(path.startswith(f"{folder}/") for path, _ in chosen):
                    pieces = itertools.chain([_new_folder(folder, owner)], pieces)
                await self._write_tree(pieces)

    async def read_parent_defaults(self) -> plan.Defaults:
        """Reads the defaults of the parent template, whose disk this VM booted.

        Also kills the parent's start command, which the boot has started.
        """
        with suppress(RequestError):
            await self._call(calls.SignalCommand("template", _SIGKILL))
        content = (await self._read(DEFAULTS_FILE)).removeprefix(DEFAULTS_FORMAT)
        user, workdir, _, *variables = [*content.decode(errors="replace").split("\0"), "", ""]
        pairs = (each.partition("=") for each in variables if each)
        return plan.Defaults(user, workdir, {name: value for name, _, value in pairs})

    async def set_defaults(self, defaults: plan.Defaults, start: str | None) -> None:
        """Writes the defaults and the start command to the file that the agent reads."""
        variables = [f"{name}={value}" for name, value in defaults.env.items()]
        fields = [defaults.user, defaults.workdir, start or "", *variables]
        content = pack_defaults([field.replace("\0", "").encode() for field in fields])
        entry = calls.Entry(DEFAULTS_FILE[1:], stat.S_IFREG | 0o644, len(content), time.time())
        await self._write_tree(iter([entry, content]))
        if defaults.workdir:
            await self.execute(plan.MakeFolder(defaults.workdir, defaults.user or "root"))
        # Make one call as the default user, so that an unknown user fails the build and not every
        # later command.
        await self._call(calls.StatFile(b"/"))

    async def start(
        self, start: str | None, ready: str | None, timeout_s: float, region: str
    ) -> None:
        """Runs the start command, and returns once `ready` succeeds. `start` keeps running."""
        starting = None
        if start:
            call = calls.StartCommand(new_id(Kind.COMMAND, region), "", shell=start, attach=True)
            await anext(answers := self._agent.call(call))
            starting = asyncio.create_task(_follow(answers, self._log))
        try:
            async with asyncio.timeout(timeout_s):
                deadline, delay_s = time.monotonic() + timeout_s, _MIN_PROBE_DELAY_S
                while True:
                    await asyncio.sleep(delay_s)
                    began_at = time.monotonic()
                    is_ready = not ready or (await self._run(None, shell=ready)).exit_code == 0
                    if starting and starting.done() and (code := starting.result().exit_code):
                        raise Failed(Cause.BUILD_FAILED, f"the start command exited with {code}")
                    if is_ready:
                        return
                    now = time.monotonic()
                    delay_s = next_probe_delay(probe_s=now - began_at, left_s=deadline - now)
        except TimeoutError:
            raise Failed(Cause.BUILD_FAILED, f"it was not ready within {timeout_s:g} s") from None
        finally:
            if starting:
                starting.cancel()
                await asyncio.gather(starting, return_exceptions=True)

    async def _run(self, log: BuildLog | None, **options: Any) -> calls.Exit:
        call = calls.StartCommand(f"build-{secrets.token_hex(8)}", "", attach=True, **options)
        end = await _follow(self._agent.call(call), log)
        # Kill what the step left running. A cached step leaves no processes, and both must give the
        # same result.
        await self._call(calls.SignalCommand(call.id, _SIGKILL))
        return end

    async def _call(self, call: calls.Call, pieces: Pieces | None = None) -> list[calls.Answer]:
        return [answer async for answer in self._agent.call(call, pieces)]

    async def _write_tree(self, pieces: Iterator[bytes | calls.Entry]) -> None:
        async def read() -> Pieces:
            while (piece := await in_thread(next, pieces, None)) is not None:
                yield piece

        await self._call(calls.WriteTree(b"/", "root"), read())

    async def _is_folder(self, path: str) -> bool:
        try:
            return bool(await self._call(calls.StatFile(f"{path}/".encode(), "root")))
        except RequestError as refusal:
            if refusal.code != Code.FILE_NOT_FOUND:
                raise
            return False

    async def _resolve_owner(self, owner: str, *, own_group: bool) -> tuple[int, int]:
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
        text = await self._read(f"/etc/{table}".encode())
        for row in (line.split(b":") for line in text.splitlines()):
            if row[0] == name.encode() and row[2:] and row[2].isdigit():
                return [int(field[:10]) % 2**32 for field in row[2:4] if field.isdigit()]
        raise Failed(Cause.BUILD_FAILED, f"/etc/{table} has no {name}")

    async def _read(self, path: bytes) -> bytes:
        """Returns the file's content, or no bytes if it cannot be read."""
        text = b""
        with suppress(RequestError):
            async with aclosing(self._agent.call(calls.ReadFile(path, "root"))) as answers:
                async for answer in answers:
                    if len(text := text + getattr(answer, "data", b"")) > _MAX_TABLE_BYTES:
                        break
        return text


def next_probe_delay(probe_s: float, left_s: float) -> float:
    """The time until the next probe. It shrinks near the deadline, so a late success is seen."""
    return max(
        _MIN_PROBE_DELAY_S, min(_DELAY_PER_PROBE_TIME * probe_s, _MAX_PROBE_DELAY_S, left_s / 2)
    )


def _new_folder(path: str, owner: tuple[int, int]) -> calls.Entry:
    return calls.Entry(path.strip("/").encode(), stat.S_IFDIR | 0o755, 0, time.time(), b"", *owner)


async def _follow(answers: AsyncGenerator[calls.Answer, None], log: BuildLog | None) -> calls.Exit:
    async with aclosing(answers):
        while not isinstance(answer := await anext(answers), calls.Exit):
            if log and isinstance(answer, calls.Output):
                log.write(answer.data)
    return answer
