"""Everything that the worker sends to the scheduler: heartbeats, reports and activity."""

import os
from collections.abc import Sequence
from contextlib import suppress

import msgspec
import nats.errors
import structlog

from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.heartbeats import encode_heartbeat
from sandlot_shared.domain.built_ins import BUILT_INS
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import (
    ActivityBatch,
    Heartbeat,
    HeartbeatReply,
    Report,
    WorkerStatus,
)
from sandlot_shared.protocol.store_health import StoreHealthFile
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.background import Background
from sandlot_shared.runtime.settings import HostSettings, WorkerSettings
from sandlot_worker.microvm.vm_host import VmHost

log = structlog.get_logger()

_MIB = 1024 * 1024
_SECRETS_TIMEOUT_S = 2
# Short, so that many heartbeats can be tried within one lease if one of several schedulers hangs.
_HEARTBEAT_TIMEOUT_S = 3


class SchedulerClient:
    def __init__(
        self,
        settings: WorkerSettings,
        host_settings: HostSettings,
        bus: Bus,
        host: VmHost,
        address: str,
    ) -> None:
        self._bus = bus
        self._host = host
        self._worker_id = settings.worker_id
        self._sending = Background()
        self._store_health = StoreHealthFile(host_settings.data_dir)
        self.pool_target = 0
        self.is_draining = False
        memory_mib = settings.worker_memory_mib or _physical_memory_mib()
        offered_mib = int(memory_mib * settings.memory_overcommit)
        offered_disk_mib = int(host.space.capacity_bytes // _MIB * settings.disk_overcommit)
        self._status = WorkerStatus(
            address=address,
            encrypts_layers=True,
            mounts_volumes=True,
            vmm=host.vmm_name,
            vmm_version=host.vmm_version,
            accelerator=host.accelerator,
            choice_reason=host.choice_reason,
            architecture=host.platform.architecture,
            cpu=host.platform.cpu,
            compatibility=host.platform.compatibility,
            cpu_features=host.platform.cpu_features,
            former_compatibilities=host.former_compatibilities,
            slots=settings.worker_slots,
            memory_mib=offered_mib,
            disk_mib=offered_disk_mib,
            largest=Size(
                cpus=min(len(os.sched_getaffinity(0)), host.max_cpus),
                memory_mib=min(memory_mib, offered_mib),
                disk_mib=min(host_settings.volume_gib * 1024, offered_disk_mib),
            ),
            templates=tuple(BUILT_INS),
            pool_ready=0,
            pool_target=0,
        )

    def room_for_pool(self, held: list[Size]) -> int:
        """How many pool clones fit beside sandboxes of the sizes in `held`.

        Clones reserve no capacity, so they may use only what the sandboxes leave.
        """
        free_mib = self._status.memory_mib - sum(size.memory_mib for size in held)
        unreserved = min(self._status.slots - len(held), free_mib // Size().memory_mib)
        return max(0, min(unreserved, self._host.monitor.room_for_pools()))

    async def heartbeat(
        self,
        holdings: list[Report],
        starting: dict[str, tuple[int, int]],
        database_id: str | None,
        leaving: bool = False,
        cached_tenants: Sequence[str] = (),
    ) -> HeartbeatReply:
        status = msgspec.structs.replace(
            self._status,
            prepared_templates=self._host.prepared_templates(),
            pool_ready=self._host.pool_ready,
            pool_target=self.pool_target,
            pooled_layers=tuple(self._host.pooled_layers()),
            draining=self.is_draining,
            health=self._host.monitor.health(),
            store_error=self._store_health.read_error(),
            public_layers=tuple(self._host.public_layers()),
        )
        heartbeat = Heartbeat(
            status=status,
            holdings=holdings,
            starting=starting,
            database_id=database_id,
            layers=self._host.layers(),
            cached_tenants=list(cached_tenants),
            leaving=leaving,
        )
        answer = await self._bus.ask(
            self._bus.subjects.heartbeats(self._worker_id),
            encode_heartbeat(heartbeat),
            timeout_s=1 if leaving else _HEARTBEAT_TIMEOUT_S,
        )
        reply = msgspec.json.decode(answer, type=HeartbeatReply)
        if reply.is_revoked:
            # The process stays, to freeze its VMs when the lease lapses. `join` reads this line.
            log.error("revoked", worker_id=self._worker_id)
            raise nats.errors.Error("this worker is revoked, and needs a new invitation")
        return reply

    async def leave(self, database_id: str | None) -> None:
        """Tells the scheduler that this worker is stopping, if the scheduler can be reached."""
        with suppress(nats.errors.Error):
            await self.heartbeat([], {}, database_id, leaving=True)

    def report(self, report: Report) -> None:
        """Sends the report in the background. If it is lost, the next heartbeat repeats it."""
        self._sending.start(self._send(report))

    async def send_activity(self, batch: ActivityBatch) -> None:
        await self._bus.store(self._bus.subjects.activity(self._worker_id), batch)

    async def fetch_secrets(self, worker_key: bytes, sandbox_id: str) -> dict[str, str] | None:
        """The sandbox's secrets by name, or None if the scheduler does not answer."""
        subject = self._bus.subjects.secrets(self._worker_id)
        with suppress(nats.errors.Error):
            if self._bus.client.is_connected:
                answer = await self._bus.ask(subject, sandbox_id.encode(), _SECRETS_TIMEOUT_S)
                return keys.open_env(worker_key, f"secrets:{sandbox_id}", answer)
        return None

    async def _send(self, report: Report) -> None:
        try:
            await self._bus.post(self._bus.subjects.reports(self._worker_id), report)
        except nats.errors.Error as error:
            log.warning("a report waits for the next heartbeat", error=repr(error))


def _physical_memory_mib() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MIB
