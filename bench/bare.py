"""A baseline: the same jailed VMM and guest, called directly, with no control plane."""

import asyncio
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvloop

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import calls
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.release import release_host
from sandlot_worker.microvm.vm_host import VmHost


class BareVmm:
    def __init__(self, runner: asyncio.Runner, host: VmHost) -> None:
        self.run = runner.run
        self._host = host

    def prepare_base(self, size: Size) -> None:
        self.run(self._host.prepare_base(size))

    def fill_pool(self, size: Size, count: int = 1) -> None:
        async def fill() -> None:
            changed = self._host.pool_changed
            self._host.set_pool(size, count)
            while self._host.pool_ready < count:
                await changed.wait()
                changed.clear()

        self.run(asyncio.wait_for(fill(), 120))

    @contextmanager
    def machine(self, size: Size) -> Iterator[Machine]:
        self.prepare_base(size)
        machine = self.run(self._host.launch(new_id(Kind.SANDBOX, "bare"), size))
        try:
            yield machine
        finally:
            self.run(machine.destroy())

    def launch_and_run_true(self, size: Size, source: str, lap: Callable[[], None]) -> None:
        async def once() -> None:
            machine = await self._host.launch(new_id(Kind.SANDBOX, "bare"), size)
            try:
                assert machine.source == source, machine.source
                lap()
                await run_true(machine)
                lap()
            finally:
                await machine.destroy()

        self.run(once())

    def launch_at_once(self, count: int, lap: Callable[[], None]) -> None:
        async def burst() -> None:
            ids = (new_id(Kind.SANDBOX, "bare") for _ in range(count))
            machines = await asyncio.gather(*(self._host.launch(each, Size()) for each in ids))
            lap()
            await asyncio.gather(*(machine.destroy() for machine in machines))

        self.run(burst())


@contextmanager
def bare_vmm(settings: HostSettings) -> Iterator[BareVmm]:
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        try:
            host = runner.run(VmHost.open(settings))
            try:
                yield BareVmm(runner, host)
            finally:
                runner.run(host.close())
        finally:
            release_host(settings)


async def run_true(machine: Machine) -> None:
    start = calls.StartCommand(id=uuid.uuid4().hex, fingerprint="", argv=["true"], attach=True)
    answers = [answer async for answer in machine.agent.call(start)]
    assert answers[-1] == calls.Exit("exited", 0), answers
