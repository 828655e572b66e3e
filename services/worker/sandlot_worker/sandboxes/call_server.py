"""Serves the api's calls into sandboxes: commands, files, ports and build uploads.

Each call has its own connection. The server checks the api's token, finds the sandbox's VM, and
relays between the api and the guest agent.
"""

import asyncio
import hmac
import time
from collections.abc import Coroutine
from contextlib import aclosing, nullcontext, suppress
from weakref import WeakSet

from msgspec.structs import replace

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls, command_reports, link
from sandlot_shared.protocol.messages import Order
from sandlot_shared.runtime import keys, telemetry
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.agent.client import Pieces
from sandlot_worker.agent.connection import AgentUnreachable
from sandlot_worker.builds.uploads import Uploads
from sandlot_worker.control.report_sender import ReportSender
from sandlot_worker.egress.controller import EgressController
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.sandboxes.manager import SandboxManager
from sandlot_worker.sandboxes.runner import SandboxRunner

_OPENING_TIMEOUT_S = 10
# The limit on connections that have not sent their token yet. Beyond it, the oldest is closed.
MAX_UNOPENED = 1024


class CallServer:
    def __init__(
        self,
        sandboxes: SandboxManager,
        egress: EgressController,
        uploads: Uploads,
        reports: ReportSender,
        worker_key: bytes,
    ) -> None:
        self._sandboxes = sandboxes
        self._egress = egress
        self._uploads = uploads
        self._reports = reports
        self._key = worker_key
        self._token = keys.link_token(worker_key)
        self._unopened: dict[link.Link, None] = {}
        self._synced = WeakSet[Machine]()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = link.Link(reader, writer)
        try:
            opening = await self._opening_of(connection)
            with telemetry.span("vm.call", opening.traceparent, sandbox_id=opening.sandbox_id):
                await self._answer(connection, opening)
        except (link.LinkBroken, TimeoutError):
            pass
        finally:
            connection.close()

    async def _opening_of(self, connection: link.Link) -> link.Opening:
        if len(self._unopened) >= MAX_UNOPENED:
            oldest = next(iter(self._unopened))
            del self._unopened[oldest]
            oldest.abort()
        self._unopened[connection] = None
        try:
            async with asyncio.timeout(_OPENING_TIMEOUT_S):
                return await connection.receive(link.OPENING)
        finally:
            self._unopened.pop(connection, None)

    async def _answer(self, connection: link.Link, opening: link.Opening) -> None:
        try:
            if (
                not hmac.compare_digest(opening.token, self._token)
                or opening.version > link.VERSION
            ):
                raise RequestError(Code.UNAVAILABLE, "the worker refuses this api's key or version")
            dispatch = self._dispatch(connection, opening.sandbox_id, opening.call)
            if isinstance(opening.call, calls.Uploading):
                last = await dispatch
            else:
                last = await _until_hangup(connection, dispatch)
        except RequestError as error:
            last = calls.Refused(error.code, error.message)
        if last:
            await connection.send(last)
            # Read the rest of any upload. Closing with data unread would reset the connection, and
            # the api would lose the answer.
            async with asyncio.timeout(_OPENING_TIMEOUT_S):
                while True:
                    await connection.receive(link.UPLOAD)

    async def _dispatch(
        self, connection: link.Link, sandbox_id: str, call: calls.Call
    ) -> calls.Message | None:
        """Carries out one call. Returns the last message to send, unless the guest's ended it.

        `Moved` tells the api to look the sandbox up again. It is `in_doubt` if the call may have
        taken effect.
        """
        if isinstance(call, calls.ReadReports):
            return await self._send_reports(connection, sandbox_id, set(call.ids))
        if (runner := self._sandboxes.get(sandbox_id)) is None:
            return calls.Moved(in_doubt=False)
        if isinstance(call, calls.UploadForBuild):
            # A report means that the build has ended, unless it only says that the build is waiting
            # for its parent's layer.
            if (report := runner.record.report) and not report.lacks_layer:
                raise RequestError(Code.WRONG_STATE, "the build no longer waits for an upload")
            await connection.send(calls.Done())
            pieces, max_mib = _pieces(connection, call), runner.record.order.size.disk_mib
            return calls.FileEnd("", await self._uploads.receive(sandbox_id, pieces, max_mib))
        with nullcontext() if isinstance(call, calls.GetMetrics) else runner.idle.during():
            machine = await runner.enter()
            if machine is None or machine.ended.done():
                return calls.Moved(in_doubt=False)
            meant = call.instance if isinstance(call, calls.StartCommand) else None
            if meant not in (None, machine.instance):
                return calls.Moved(in_doubt=False)
            if runner.is_fenced:
                raise RequestError(
                    Code.UNAVAILABLE, "it is frozen until its worker's lease is renewed"
                )
            if machine.paused:
                wake = f"POST /v1/sandboxes/{sandbox_id}/wake"
                message = f"sandbox {sandbox_id} is paused; wake it with {wake}"
                raise RequestError(Code.WRONG_STATE, message)
            sealed = runner.record.order.sealed_env
            if sealed and isinstance(call, calls.StartCommand | calls.OpenSession):
                call = replace(call, env=keys.open_env(self._key, sandbox_id, sealed) | call.env)
            if isinstance(call, calls.Changing):
                await self._sync_claim(machine)
            try:
                await self._relay(connection, runner, machine, call)
            except AgentDisconnected as error:
                return calls.Moved(in_doubt=not isinstance(error, AgentUnreachable))
            except RequestError as error:
                error.message += _advice(error, call, runner.record.order)
                raise
        return None

    async def _send_reports(
        self, connection: link.Link, sandbox_id: str, command_ids: set[str]
    ) -> calls.Done:
        if (runner := self._sandboxes.get(sandbox_id)) and runner.commands.recorder:
            await runner.commands.recorder.catch_up(command_ids)
        await connection.send(calls.Done())
        for report in self._reports.recent(sandbox_id, command_ids):
            await connection.send(calls.Chunk(command_reports.seal(self._key, report)))
        return calls.Done()

    async def _sync_claim(self, machine: Machine) -> None:
        """Makes the machine's claim durable before the first call that changes its disk.

        After a power cut, adoption erases a machine without a claim, and with it writes that were
        acknowledged.
        """
        if machine not in self._synced:
            try:
                await in_thread(machine.resources.files.sync_claim)
            except OSError as error:
                message = f"the worker cannot write: {error.strerror}"
                raise RequestError(Code.UNAVAILABLE, message) from error
            self._synced.add(machine)

    async def _relay(
        self, connection: link.Link, runner: SandboxRunner, machine: Machine, call: calls.Call
    ) -> None:
        pieces = _pieces(connection, call) if isinstance(call, calls.Uploading) else None
        began_at = time.monotonic()
        # The command whose exit may still be missing from the history.
        unread = call if isinstance(call, calls.StartCommand | calls.AttachCommand) else None
        starting = call if isinstance(call, calls.StartCommand) else None
        if starting and (recorder := runner.commands.recorder) and is_id(starting.id, Kind.COMMAND):
            answers = recorder.start(starting)
        else:
            answers = machine.agent.call(call, pieces)
        try:
            async with aclosing(answers):
                async for answer in answers:
                    if starting:
                        runner.commands.started(starting)
                        if starting.keep_awake:
                            runner.idle.watch_commands(machine)
                        starting = None
                    if isinstance(answer, calls.Exit):
                        assert isinstance(call, calls.StartCommand | calls.AttachCommand)
                        runner.commands.exited(call.id, answer)
                        denied = self._egress.denials_since(
                            runner.record.order.sandbox_id, began_at
                        )
                        answer, unread = replace(answer, denied=denied), None
                    await connection.send(answer)
        finally:
            if unread and not machine.ended.done():
                if unread.attach if isinstance(unread, calls.StartCommand) else unread.follow:
                    runner.commands.catch_up(machine, unread.id)
                else:
                    runner.commands.watch(machine)


def _advice(error: RequestError, call: calls.Call, order: Order) -> str:
    """How to get more room. The guest's message begins with the path that found none."""
    is_on_volume = isinstance(call, calls.FileCall) and call.options.drive is not None
    if error.code != Code.DISK_FULL or (error.message.startswith("/dev/") and not is_on_volume):
        return ""
    if is_on_volume or any(error.message.startswith(f"{each.path}/") for each in order.volumes):
        return "; for more room, make a volume from this one with a larger size_mib"
    return (
        f"; grow its disk of {order.size.disk_mib} MiB with a larger disk_mib in "
        f"POST /v1/sandboxes/{order.sandbox_id}/resize (`sandlot resize`)"
    )


async def _pieces(connection: link.Link, call: calls.Call) -> Pieces:
    """Yields what the api sends after its call.

    An upload ends at its `Done`. A tunnel passes `Done` on as a half-close, and ends only when the
    caller disconnects.
    """
    is_tunnel = isinstance(call, calls.Connect)
    while True:
        try:
            message = await connection.receive(link.UPLOAD)
        except link.LinkBroken:
            if is_tunnel:
                return
            raise
        if isinstance(message, calls.Done) and not is_tunnel:
            return
        yield message.data if isinstance(message, calls.Chunk) else message


async def _until_hangup(
    connection: link.Link, dispatch: Coroutine[None, None, calls.Message | None]
) -> calls.Message | None:
    """Runs `dispatch`, and cancels it if the caller disconnects.

    A silent command causes no writes, so only a read can notice that the caller has gone.
    """
    running = asyncio.create_task(dispatch)
    try:
        hangup = asyncio.create_task(_hangup(connection))
        await asyncio.wait([running, hangup], return_when=asyncio.FIRST_COMPLETED)
        hangup.cancel()
        await asyncio.wait([hangup])
        return running.result() if running.done() else None
    finally:
        running.cancel()


async def _hangup(connection: link.Link) -> None:
    with suppress(link.LinkBroken):
        await connection.receive(link.UPLOAD)
