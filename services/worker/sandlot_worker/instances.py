"""The VMs of one sandbox, and the steps that an order takes with them.

There is one, but for the time between the start of a replacement and the scheduler's word that it
is recorded. Until then the old one stays frozen, so a start that fails or times out loses nothing.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

from sandlot_shared import calls, telemetry
from sandlot_shared.errors import Cause, Failed, Refusal
from sandlot_shared.events import Capture
from sandlot_shared.messages import Order, Phase, Start
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.builds.builder import Workshop
from sandlot_worker.machines import Machine
from sandlot_worker.metering import CpuMeter

_FLUSH_TIMEOUT_S = 5


class Instances:
    def __init__(
        self, workshop: Workshop, machines: list[Machine], on_end: Callable[[], None]
    ) -> None:
        self._workshop = workshop
        self._host = workshop.host
        self._on_end = on_end
        self._machines: dict[str, Machine] = {}
        self.meter = CpuMeter(workshop.journal)
        for machine in machines:
            self._hold(machine)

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

    async def rest_on(self, instance: str, layer_id: str) -> None:
        if machine := self.get(instance):
            await self._host.rebase(machine, layer_id)

    async def start(self, order: Order, start: Start, instance: str) -> None:
        for other in list(self._machines):
            if machine := self.alive(other):
                await machine.pause()
        with telemetry.span("vm.launch"):
            self._hold(await self._new_machine(order, start, instance))

    async def capture(self, machine: Machine, layer_id: str, goal: Phase) -> Capture:
        with telemetry.span("vm.capture"):
            if not machine.paused:
                await _flush_files(machine, layer_id)
            resume = goal == Phase.RUNNING
            frozen_ms = await self._host.capture(machine, layer_id, then_resume=resume)
        # Once it is suspended, it may be placed elsewhere, and no longer ours to report.
        self.meter.sample(0)
        platform = machine.platform
        vmm = f"{platform.vmm} {platform.vmm_version} ({platform.accelerator})"
        return Capture(
            frozen_ms=round(frozen_ms, 1),
            architecture=platform.architecture,
            compatibility=platform.compatibility,
            platform=f"{vmm} on {platform.cpu}",
        )

    def let_go(self) -> None:
        for machine in self._machines.values():
            machine.ended.remove_done_callback(self._ended)

    async def _new_machine(self, order: Order, start: Start, instance: str) -> Machine:
        if start.recipe:
            return await self._workshop.build(order, start.recipe, instance)
        if start.layer_id:
            return await self._host.restore(
                order.sandbox_id,
                start.layer_id,
                instance,
                memory=start.memory,
                new_identity=start.new_identity,
                boot_size=order.size,
            )
        if start.disk_of is None:
            return await self._host.launch(order.sandbox_id, order.size, instance)
        if (ended := self.get(start.disk_of)) is None:
            raise Failed(Cause.VM_LOST, "the worker no longer has the sandbox's disk")
        return await self._host.boot_disk_of(ended, instance)

    def _hold(self, machine: Machine) -> None:
        self._machines[machine.instance] = machine
        self.meter.begin(machine)
        machine.ended.add_done_callback(self._ended)

    def _ended(self, _: object) -> None:
        self._on_end()


async def _flush_files(machine: Machine, layer_id: str) -> None:
    """So that the disk alone has them too. The memory has them anyway, so a failure is no loss."""
    sync = calls.StartCommand(id=layer_id, fingerprint="", argv=["sync"], user="root", attach=True)
    with suppress(TimeoutError, AgentDisconnected, Refusal):
        async with asyncio.timeout(_FLUSH_TIMEOUT_S), aclosing(machine.agent.call(sync)) as answers:
            async for answer in answers:
                # An image need not have that program.
                if isinstance(answer, calls.Exit) and answer.exit_code:
                    await machine.agent.sync()
