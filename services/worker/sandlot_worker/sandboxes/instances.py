"""The VMs of one sandbox: starting, capturing, metering and destroying them.

An instance is one VM of a sandbox, named by the operation that started it. A sandbox normally has
one. It has two from the start of a replacement, as in a rollback, until the scheduler has recorded
that start. The old VM stays paused until then, so a start that fails or times out loses nothing.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, aclosing, suppress
from typing import NamedTuple

from sandlot_shared.domain.errors import Cause, Failed, RequestError
from sandlot_shared.domain.events import BuildOutput, Capture, UsageSampled
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.messages import Order, Phase, Start
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.activity_buffer import ActivityBuffer
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.volumes.drive import VolumeSource
from sandlot_worker.microvm.volumes.mounting import mount_volumes
from sandlot_worker.sandboxes.context import WorkerContext

_FLUSH_TIMEOUT_S = 5
_FULL_FLUSH_TIMEOUT_S = 45


class Saved(NamedTuple):
    """What an order's captures have made. None is what the order did not ask for."""

    capture: Capture | None = None
    volume_layers: tuple[str, ...] | None = None
    is_synced: bool = True


class Instances:
    def __init__(
        self, context: WorkerContext, machines: list[Machine], on_stop: Callable[[], None]
    ) -> None:
        """`on_stop` is called when a VM ends or is held."""
        self._activity = context.activity
        self._builder = context.builder
        self._host = context.host
        self._on_stop = on_stop
        self._machines: dict[str, Machine] = {}
        self._pins = ExitStack()
        self.meter = CpuMeter(context.activity)
        for machine in machines:
            self._track(machine)

    def __len__(self) -> int:
        return len(self._machines)

    def get(self, instance: str | None) -> Machine | None:
        return self._machines.get(instance) if instance is not None else None

    def alive(self, instance: str | None) -> Machine | None:
        machine = self.get(instance)
        return machine if machine and not machine.ended.done() else None

    async def destroy_all_but(self, kept: str | None) -> None:
        for instance, machine in list(self._machines.items()):
            if instance != kept:
                machine.ended.remove_done_callback(self._ended)
                self.meter.finish(machine)
                await machine.destroy()
                del self._machines[instance]

    async def rebase(self, instance: str, layer_id: str) -> None:
        """Makes a stored layer the parent of the instance's next capture."""
        if machine := self.get(instance):
            await self._host.rebase(machine, layer_id)

    async def follow_volumes(self, order: Order) -> None:
        """Pins the volumes' stored layers, and makes each the parent of its drive's next capture.

        Without the pins, the fetch of one large volume could evict another before the start, and
        each further reader would fetch a volume whose bytes are here.
        """
        stored = {n: each.layer_id for n, each in enumerate(order.volumes) if each.layer_id}
        start = order.start
        origin = [start.layer_id] if stored and start and start.layer_id else []
        self._pins.close()
        if stored and order.goal != Phase.GONE:
            self._pins.enter_context(self._host.pinned(*stored.values(), *origin))
            if machine := self.get(start.disk_of if start else order.instance):
                for number, drive in enumerate(machine.resources.drives):
                    is_new = stored.get(number) not in (None, drive.lineage.ancestry.parent)
                    if is_new:
                        await self._host.rebase(machine, stored[number], number)

    async def start(self, order: Order, start: Start, instance: str) -> None:
        """Pauses any other instance, and starts this one from the source that `start` names."""
        self._host.space.require_space_to_start()
        volumes = self._host.volume_sources(order.volumes, self.get(start.disk_of))
        if old := self.alive(start.disk_of):
            await flush_all_files(old, for_good=True)
        for other in list(self._machines):
            if machine := self.alive(other):
                await machine.pause()
        with telemetry.span("vm.launch"):
            machine = await self._new_machine(order, start, instance, volumes)
            await mount_volumes(machine, volumes)
            self._track(machine)

    async def finish_start(self, order: Order, machine: Machine) -> None:
        """For an instance whose start the last worker process may have left before its mounts."""
        assert order.start is not None
        volumes = self._host.volume_sources(order.volumes, self.get(order.start.disk_of))
        await mount_volumes(machine, volumes)

    async def commit(self, machine: Machine, order: Order) -> Saved:
        """Captures the order's volumes alone. The machine may have ended."""
        volumes = self._host.volume_capture(machine, order.volumes)
        await volumes.commit(pauses=order.goal == Phase.FROZEN)
        return Saved(None, volumes.made)

    async def capture(
        self, machine: Machine, layer_id: str, order: Order, on_resumed: Callable[[], None]
    ) -> Saved:
        if order.is_checkpoint:
            self._host.space.require_space_for_checkpoint(machine.max_capture_bytes())
        volumes = self._host.volume_capture(machine, order.volumes)
        with telemetry.span("vm.capture"):
            frozen_ms = await self._host.capture(
                machine,
                layer_id,
                then_resume=order.goal == Phase.RUNNING,
                memory=order.captures_memory,
                on_resumed=on_resumed,
                volumes=volumes,
            )
        # Report the CPU time now. Once suspended, the sandbox may be placed on another worker, and
        # this one could no longer report on it.
        self.meter.sample(0)
        platform = machine.platform
        vmm = f"{platform.vmm} {platform.vmm_version} ({platform.accelerator})"
        capture = Capture(
            frozen_ms=round(frozen_ms, 1),
            architecture=platform.architecture,
            compatibility=platform.compatibility,
            cpu_features=platform.cpu_features,
            platform=f"{vmm} on {platform.cpu}",
            memory=order.captures_memory,
        )
        return Saved(capture, volumes.made if order.volumes else None)

    def detach(self) -> None:
        """Stops listening to the VMs, which keep running."""
        for machine in self._machines.values():
            machine.on_held = None
            machine.ended.remove_done_callback(self._ended)

    async def _new_machine(
        self, order: Order, start: Start, instance: str, volumes: list[VolumeSource]
    ) -> Machine:
        if start.recipe:
            return await self._builder.build(order, start.recipe, instance)
        if start.layer_id:
            if start.is_from_template and start.memory:
                self._host.count_create(order.tenant_id, start.layer_id)
            return await self._host.restore(
                order.sandbox_id,
                start.layer_id,
                instance,
                memory=start.memory,
                new_identity=start.new_identity,
                boot_size=order.size,
                volumes=volumes,
                mounted=start.mounted_volumes,
            )
        if start.disk_of is None:
            return await self._host.launch(
                order.sandbox_id,
                order.size,
                instance,
                start.template,
                lambda step: self._activity.add(order.sandbox_id, BuildOutput(f"{step}\n")),
            )
        if (old := self.get(start.disk_of)) is None:
            raise Failed(Cause.VM_LOST, "the worker no longer has the sandbox's disk")
        return await self._host.boot_disk_of(old, instance, order.size, volumes)

    def _track(self, machine: Machine) -> None:
        self._machines[machine.instance] = machine
        self.meter.begin(machine)
        machine.on_held = self._on_stop
        machine.ended.add_done_callback(self._ended)

    def _ended(self, _: object) -> None:
        self._on_stop()


async def flush_files(machine: Machine, layer_id: str) -> None:
    """Asks the guest to sync, so that a capture's disk is complete without its memory.

    A failure loses nothing, because the captured memory still holds the unsynced writes.
    """
    sync = calls.StartCommand(id=layer_id, fingerprint="", argv=["sync"], user="root", attach=True)
    with suppress(TimeoutError, AgentDisconnected, RequestError):
        async with asyncio.timeout(_FLUSH_TIMEOUT_S), aclosing(machine.agent.call(sync)) as answers:
            async for answer in answers:
                # The image may have no `sync` program.
                if isinstance(answer, calls.Exit) and answer.exit_code:
                    await machine.agent.sync()


async def flush_all_files(machine: Machine, *, for_good: bool) -> None:
    """Syncs a guest whose memory is not kept. This must fail rather than lose a write."""
    if for_good:
        # A call in flight could otherwise report a write that came after the sync.
        machine.agent.disconnect()
    kept = "so its disk alone would lack some files"
    if machine.paused:
        raise Failed(Cause.WRONG_STATE, f"the VM is paused and cannot sync, {kept}")
    try:
        async with asyncio.timeout(_FULL_FLUSH_TIMEOUT_S):
            await machine.agent.sync()
    except (TimeoutError, AgentDisconnected, RequestError) as error:
        why = f"the guest did not sync within {_FULL_FLUSH_TIMEOUT_S} s, {kept}"
        raise Failed(Cause.GUEST_UNRESPONSIVE, why) from error


class CpuMeter:
    """Reports the CPU time of a sandbox's VMs, as the host measures it.

    Time that a VM spent in a warm pool does not count.
    """

    def __init__(self, activity: ActivityBuffer) -> None:
        self._activity = activity
        self._counted: dict[Machine, float] = {}

    def begin(self, machine: Machine) -> None:
        self._counted[machine] = machine.cpu_s()

    def sample(self, min_s: float) -> None:
        for machine in self._counted:
            self._sample(machine, min_s)

    def finish(self, machine: Machine) -> None:
        if machine in self._counted:
            self._sample(machine, 0)
            del self._counted[machine]

    def _sample(self, machine: Machine, min_s: float) -> None:
        cpu_s = machine.cpu_s()
        if (used_s := round(cpu_s - self._counted[machine], 3)) > min_s:
            self._activity.add(machine.sandbox_id, UsageSampled(used_s))
            self._counted[machine] = cpu_s
