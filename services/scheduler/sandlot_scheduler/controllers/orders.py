"""Sends orders to workers, and transfers to snapshotters. Sending one again is always safe."""

from datetime import UTC, datetime

import nats.errors
import structlog
from msgspec.structs import replace

from sandlot_scheduler.controllers.layer_keys import LayerKeys
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.sizes import MessageTooLarge
from sandlot_shared.domain.commands import Observe
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.protocol.messages import Order, Phase, Report
from sandlot_shared.protocol.transfers import Transfer
from sandlot_shared.runtime import keys, telemetry
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.config import revocations
from sandlot_shared.store.state import variables

log = structlog.get_logger()


class OrderSender:
    def __init__(
        self, settings: SchedulerSettings, store: Store, bus: Bus, encryption_key: bytes
    ) -> None:
        self._store = store
        self._bus = bus
        self._encryption_key = encryption_key
        self._layer_keys = LayerKeys(store, encryption_key)
        self._transfer_timeout_s = settings.transfer_timeout_s

    async def send_order(
        self, worker_id: str, order: Order, has_env: bool = False
    ) -> Observe | None:
        """An order that is lost here goes again after the worker's next heartbeat.

        Sending again cannot help one that is too large for the bus. For that, this returns the
        refusal that the worker would have reported.
        """
        vm_id, sealed_env = order.sandbox_id, None
        if has_env and order.goal in (Phase.RUNNING, Phase.PAUSED):
            if await revocations.is_worker_revoked(self._store, worker_id):
                return None
            env = await variables.load_env(self._store, self._encryption_key, vm_id)
            sealed_env = keys.seal_env(keys.worker_key(self._encryption_key, worker_id), vm_id, env)
        with telemetry.span(
            "scheduler.order", order.traceparent, sandbox_id=vm_id, operation_id=order.operation_id
        ):
            order = replace(
                order,
                sealed_env=sealed_env,
                sent_at=datetime.now(UTC),
                database_id=self._store.database_id,
                traceparent=telemetry.traceparent() or order.traceparent,
            )
            try:
                await self._post(self._bus.subjects.orders(worker_id), order)
            except MessageTooLarge as error:
                log.error("an order is too large", sandbox_id=vm_id, error=str(error))
                return Observe(worker_id, _too_large(order, error))
        return None

    async def send_transfer(self, worker_id: str, transfer: Transfer) -> None:
        if await revocations.is_worker_revoked(self._store, worker_id):
            return
        transfer = await self._layer_keys.add_to(transfer, worker_id)
        transfer = replace(
            transfer, timeout_s=self._transfer_timeout_s, database_id=self._store.database_id
        )
        await self._post(self._bus.subjects.transfers(worker_id), transfer)

    async def _post(self, subject: str, message: Order | Transfer) -> None:
        try:
            await self._bus.post(subject, message)
        except MessageTooLarge:
            raise
        except nats.errors.Error as error:
            log.warning("could not send an order", error=repr(error))


def _too_large(order: Order, error: MessageTooLarge) -> Report:
    cause = Cause.BUILD_FAILED if order.start and order.start.recipe else Cause.START_FAILED
    return Report(
        sandbox_id=order.sandbox_id,
        epoch=order.epoch,
        version=order.version,
        phase=order.goal,
        failure=Failure(cause, f"its steps, variables and network policy together take {error}"),
    )
