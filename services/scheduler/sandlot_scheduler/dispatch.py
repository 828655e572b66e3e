"""Records the scheduler's decisions, and sends the orders that follow from them."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

import nats.errors
import structlog
from msgspec.structs import replace

from sandlot_shared import keys, telemetry
from sandlot_shared.background import afterwards
from sandlot_shared.bus.connection import Bus
from sandlot_shared.crash_points import crash_point
from sandlot_shared.lifecycle import Sandbox, commands
from sandlot_shared.lifecycle.orders import order_for, transfer_for
from sandlot_shared.messages import Expected, Order, Phase
from sandlot_shared.settings import SchedulerSettings
from sandlot_shared.store import Store, sandboxes, streams, variables
from sandlot_shared.transfers import Transfer

log = structlog.get_logger()

_QUICK_REPORT_S = 0.5


class Dispatcher:
    def __init__(
        self, settings: SchedulerSettings, store: Store, bus: Bus, encryption_key: bytes
    ) -> None:
        self._store = store
        self._bus = bus
        self._encryption_key = encryption_key
        self._transfer_timeout_s = settings.transfer_timeout_s
        self._just_ordered: dict[str, Sandbox] = {}
        self.on_room: Callable[[], None] = lambda: None
        """Called when a sandbox that waits for capacity may now fit."""
        self.on_fork: Callable[[], None] = lambda: None
        """Called when a fork may be able to go on."""

    async def apply(
        self, sandbox: Sandbox, command: commands.Command, *companions: streams.Companion
    ) -> Sandbox:
        change = await streams.execute(
            self._store, sandbox.id, command, loaded=sandbox, companions=companions
        )
        if not change.events:
            return change.sandbox
        before, after = change.before, change.sandbox
        assert before is not None
        for event in change.events:
            crash_point(f"scheduler.recorded.{event.type}")
        if (before.epoch, before.goal_version) != (after.epoch, after.goal_version):
            await self.send_order(after)
        if transfer_for(before) != transfer_for(after):
            await self.send_transfer(after)
        if before.reserved_on and not after.reserved_on:
            self.on_room()
        if before.state == "creating" and after.state != "creating" and after.spec.parent_id:
            self.on_fork()
        self.hand_on(after)
        types = [event.type for event in change.events]
        afterwards(partial(log.info, "recorded", sandbox_id=after.id, events=types))
        return after

    def hand_on(self, sandbox: Sandbox) -> None:
        """Wake the part of the scheduler whose turn it is."""
        if sandbox.waiting:
            self.on_room()
        elif sandbox.active and sandbox.active.stage == "children":
            self.on_fork()

    async def repeat_transfers(self) -> None:
        """A snapshotter remembers nothing, so it is asked until it answers."""
        for sandbox in await sandboxes.at_stage(self._store, "store", "fetch"):
            await self.send_transfer(sandbox)

    async def send_transfer(self, sandbox: Sandbox) -> None:
        if (transfer := transfer_for(sandbox)) and sandbox.worker_id:
            transfer = replace(
                transfer, timeout_s=self._transfer_timeout_s, database_id=self._store.database_id
            )
            await self._send(self._bus.subjects.transfers(sandbox.worker_id), transfer)

    async def dismiss(self, sandbox: Sandbox, worker_id: str) -> None:
        """Have a worker drop what it holds of a sandbox that has since been placed elsewhere."""
        order = Order(
            sandbox_id=sandbox.id,
            epoch=sandbox.epoch,
            version=0,
            goal=Phase.GONE,
            size=sandbox.spec.size,
            database_id=self._store.database_id,
        )
        await self._send(self._bus.subjects.orders(worker_id), order)

    async def foretell_start(self, sandbox: Sandbox, worker_id: str) -> None:
        await self._bus.hint(self._bus.subjects.expected(worker_id), Expected(sandbox.id))

    async def send_order(self, sandbox: Sandbox) -> None:
        """Safe at any time. An order that is lost here goes again at the next heartbeat."""
        order = order_for(sandbox)
        if order is None or sandbox.worker_id is None:
            return
        sealed_env = None
        if sandbox.spec.env_names and order.goal in (Phase.RUNNING, Phase.PAUSED):
            env = await variables.load_env(self._store, self._encryption_key, sandbox.id)
            key = keys.worker_key(self._encryption_key, sandbox.worker_id)
            sealed_env = keys.seal_env(key, sandbox.id, env)
        with telemetry.span(
            "scheduler.order",
            order.traceparent,
            sandbox_id=sandbox.id,
            operation_id=order.operation_id,
        ):
            order = replace(
                order,
                sealed_env=sealed_env,
                sent_at=datetime.now(UTC),
                database_id=self._store.database_id,
                traceparent=telemetry.traceparent() or order.traceparent,
            )
            self._just_ordered[sandbox.id] = sandbox
            asyncio.get_running_loop().call_later(_QUICK_REPORT_S, self.take_ordered, sandbox.id)
            await self._send(self._bus.subjects.orders(sandbox.worker_id), order)

    def take_ordered(self, sandbox_id: str) -> Sandbox | None:
        """As it was a moment ago, when its order went out. The record may have moved on."""
        return self._just_ordered.pop(sandbox_id, None)

    async def _send(self, subject: str, order: Order | Transfer) -> None:
        try:
            await self._bus.post(subject, order)
        except nats.errors.Error as error:
            log.warning("could not send an order", error=repr(error))
