"""Launches machines in the data folder that it is given, says so, and waits to be killed."""

import asyncio
import json
import sys

import structlog
import uvloop
from msgspec.structs import replace

from sandlot_shared.domain.sizes import Size
from sandlot_shared.runtime.settings import HostSettings, load
from sandlot_worker.microvm.vm_host import VmHost
from tests.vm_fixtures import eventually, output_of


async def main():
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    host = await VmHost.open(replace(load(HostSettings), data_dir=sys.argv[1], volume_gib=32))
    await host.prepare_base(Size())
    machines = {name: await host.launch(name, Size()) for name in ("running", "paused", "dead")}
    for name, machine in machines.items():
        await output_of(machine.agent, f"echo {name} > /dev/shm/note")
    await machines["paused"].pause()
    host.set_pool(Size(), 1)
    await eventually(lambda: host.pool_ready == 1)
    print(json.dumps({name: machine.pid for name, machine in machines.items()}), flush=True)
    await asyncio.sleep(300)


if __name__ == "__main__":
    uvloop.run(main())
