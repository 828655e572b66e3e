"""Where the api's calls enter a sandbox."""

import asyncio
import hmac
import time
from collections.abc import Coroutine
from contextlib import aclosing, nullcontext, suppress

from msgspec.structs import replace

from sandlot_shared import calls, keys, link, telemetry
from sandlot_shared.errors import Code, Refusal
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.agent.client import Pieces
from sandlot_worker.berth import Berth
from sandlot_worker.berths import Berths
from sandlot_worker.builds.uploads import Uploads
from sandlot_worker.egress.warden import Warden
from sandlot_worker.machines import Machine

_OPENING_TIMEOUT_S = 10


class Gate:
    def __init__(self, berths: Berths, warden: Warden, uploads: Uploads, worker_key: bytes) -> None:
        self._berths = berths
        self._warden = warden
        self._uploads = uploads
        self._key = worker_key
        self._token = keys.link_token(worker_key)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = link.Link(reader, writer)
        try:
            async with asyncio.timeout(_OPENING_TIMEOUT_S):
                opening = await connection.receive(link.OPENING)
            with telemetry.span("vm.call", opening.traceparent, sandbox_id=opening.sandbox_id):
                await self._answer(connection, opening)
        except (link.LinkBroken, TimeoutError):
            pass
        finally:
            connection.close()

    async def _answer(self, connection: link.Link, opening: link.Opening) -> None:
        try:
            if (
                not hmac.compare_digest(opening.token, self._token)
                or opening.version > link.VERSION
            ):
                raise Refusal(Code.UNAVAILABLE, "the worker refuses this api's key or version")
            passage = self._pass(connection, opening.sandbox_id, opening.call)
            if isinstance(opening.call, calls.Uploading):
                last = await passage
            else:
                last = await _until_hangup(connection, passage)
        except Refusal as refusal:
            last = calls.Refused(refusal.code, refusal.message)
        if last:
            await connection.send(last)
            # Closing with an upload unread would reset the connection, and lose that answer.
            async with asyncio.timeout(_OPENING_TIMEOUT_S):
                while True:
                    await connection.receive(link.UPLOAD)

    async def _pass(
        self, connection: link.Link, sandbox_id: str, call: calls.Call
    ) -> calls.Message | None:
        """Relays the guest's answers, and returns one of ours if they break off."""
        if (berth := self._berths.get(sandbox_id)) is None:
            return calls.Moved()
        if isinstance(call, calls.UploadForBuild):
            if berth.record.report:
                raise Refusal(Code.WRONG_STATE, "the build no longer waits for an upload")
            await connection.send(calls.Done())
            pieces, most_mib = _pieces(connection, call), berth.record.order.size.disk_mib
            return calls.FileEnd("", await self._uploads.receive(sandbox_id, pieces, most_mib))
        with nullcontext() if isinstance(call, calls.Measure) else berth.activity.during():
            machine = await berth.enter()
            if machine is None or machine.ended.done():
                return calls.Moved()
            if berth.is_fenced:
                raise Refusal(Code.UNAVAILABLE, "it is frozen until its worker's lease is renewed")
            if machine.paused:
                wake = f"POST /v1/sandboxes/{sandbox_id}/wake"
                message = f"sandbox {sandbox_id} is paused; wake it with {wake}"
                raise Refusal(Code.WRONG_STATE, message)
            if isinstance(call, calls.StartCommand) and (sealed := berth.record.order.sealed_env):
                call = replace(call, env=keys.open_env(self._key, sandbox_id, sealed) | call.env)
            try:
                await self._relay(connection, berth, machine, call)
            except AgentDisconnected:
                return calls.Moved()
        return None

    async def _relay(
        self, connection: link.Link, berth: Berth, machine: Machine, call: calls.Call
    ) -> None:
        pieces = _pieces(connection, call) if isinstance(call, calls.Uploading) else None
        began_at, unread = time.monotonic(), False
        starting = call if isinstance(call, calls.StartCommand) else None
        try:
            async with aclosing(machine.agent.call(call, pieces)) as answers:
                async for answer in answers:
                    if starting:
                        berth.commands.started(starting)
                        if starting.keep_awake:
                            berth.activity.watch_commands(machine)
                        starting, unread = None, True
                    if isinstance(answer, calls.Exit):
                        assert isinstance(call, calls.StartCommand | calls.AttachCommand)
                        berth.commands.exited(call.id, answer)
                        denied = self._warden.denials_since(berth.record.order.sandbox_id, began_at)
                        answer, unread = replace(answer, denied=denied), False
                    await connection.send(answer)
        finally:
            if unread and not machine.ended.done():
                berth.commands.watch(machine)


async def _pieces(connection: link.Link, call: calls.Call) -> Pieces:
    """An upload's end with its `Done`, and a tunnel's only when the caller has gone."""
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
    connection: link.Link, passage: Coroutine[None, None, calls.Message | None]
) -> calls.Message | None:
    """A silent command writes nothing, so only a read shows that its caller has gone."""
    running = asyncio.create_task(passage)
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
