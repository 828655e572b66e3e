"""What the worker tells and asks the scheduler."""

import os
from contextlib import suppress

import msgspec
import nats.errors
import structlog

from sandlot_shared import keys, wire
from sandlot_shared.background import Background
from sandlot_shared.bus.connection import Bus
from sandlot_shared.messages import ActivityBatch, Heartbeat, Report, Welcome, WorkerStatus
from sandlot_shared.settings import HostSettings, WorkerSettings
from sandlot_shared.sizes import Size
from sandlot_worker.machines import Host

log = structlog.get_logger()

_MIB = 1024 * 1024
_SECRETS_TIMEOUT_S = 2
# Short, so that one lease has room for many tries if one of several schedulers hangs.
_WELCOME_TIMEOUT_S = 3


class Presence:
    def __init__(
        self,
        settings: WorkerSettings,
        host_settings: HostSettings,
        bus: Bus,
        host: Host,
        address: str,
    ) -> None:
        self._bus = bus
        self._host = host
        self._worker_id = settings.worker_id
        self._sending = Background()
        self.pool_target = 0
        self.is_draining = False
        memory_mib = settings.worker_memory_mib or _physical_memory_mib()
        lent_mib = int(memory_mib * settings.memory_overcommit)
        self._status = WorkerStatus(
            address=address,
            vmm=host.vmm_name,
            vmm_version=host.vmm_version,
            accelerator=host.accelerator,
            choice_reason=host.choice_reason,
            architecture=host.platform.architecture,
            cpu=host.platform.cpu,
            compatibility=host.platform.compatibility,
            slots=settings.worker_slots,
            memory_mib=lent_mib,
            largest=Size(
                cpus=min(len(os.sched_getaffinity(0)), host.most_cpus),
                memory_mib=min(memory_mib, lent_mib),
                disk_mib=host_settings.volume_gib * 1024,
            ),
            templates=(wire.DEFAULT_TEMPLATE,),
            pool_ready=0,
            pool_target=0,
        )

    def room_for_pool(self, held: list[Size]) -> int:
        """Clones reserve nothing, so they take only what the sandboxes leave."""
        free_mib = self._status.memory_mib - sum(size.memory_mib for size in held)
        return max(0, min(self._status.slots - len(held), free_mib // Size().memory_mib))

    async def beat(
        self, holdings: list[Report], database_id: str | None, leaving: bool = False
    ) -> Welcome:
        status = msgspec.structs.replace(
            self._status,
            pool_ready=self._host.pool_ready,
            pool_target=self.pool_target,
            draining=self.is_draining,
            public_layers=tuple(self._host.public_layers()),
        )
        heartbeat = Heartbeat(
            status=status,
            holdings=holdings,
            database_id=database_id,
            layers=self._host.layers(),
            leaving=leaving,
        )
        answer = await self._bus.client.request(
            self._bus.subjects.heartbeats(self._worker_id),
            msgspec.json.encode(heartbeat),
            timeout=1 if leaving else _WELCOME_TIMEOUT_S,
        )
        return msgspec.json.decode(answer.data, type=Welcome)

    async def leave(self, database_id: str | None) -> None:
        with suppress(nats.errors.Error):
            await self.beat([], database_id, leaving=True)

    def report(self, report: Report) -> None:
        self._sending.start(self._send(report))

    async def send_activity(self, batch: ActivityBatch) -> None:
        await self._bus.store(self._bus.subjects.activity(self._worker_id), batch)

    async def fetch_secrets(self, worker_key: bytes, sandbox_id: str) -> dict[str, str] | None:
        """None while the scheduler does not answer."""
        subject = self._bus.subjects.secrets(self._worker_id)
        with suppress(nats.errors.Error):
            if self._bus.client.is_connected:
                answer = await self._bus.client.request(
                    subject, sandbox_id.encode(), timeout=_SECRETS_TIMEOUT_S
                )
                return keys.open_env(worker_key, f"secrets:{sandbox_id}", answer.data)
        return None

    async def _send(self, report: Report) -> None:
        try:
            await self._bus.post(self._bus.subjects.reports(self._worker_id), report)
        except nats.errors.Error as error:
            log.warning("a report waits for the next heartbeat", error=repr(error))


def _physical_memory_mib() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MIB
