"""The base snapshot that `sandlot up` builds for a new worker."""

import asyncio

from sandlot_shared.domain.sizes import Size
from sandlot_shared.runtime.authority import root_certificate
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.prebuild import Prebuild, wait_for_prebuild
from tests.vm_fixtures import eventually, new_sandbox_id, opened, output_of, temporary_host_settings


async def test_a_worker_waits_for_it_and_finds_a_base_unless_it_was_given_up():
    certificate = root_certificate(bytes(32))
    with temporary_host_settings() as settings:
        layout, prebuild = Layout(settings), Prebuild(settings, certificate)
        running = asyncio.create_task(asyncio.to_thread(prebuild.run))
        await eventually(lambda: any(layout.machines.glob("*/process.json")))
        prebuild.cancel()
        await running
        assert not [*layout.machines.iterdir(), *layout.bases.iterdir(), *layout.disks.iterdir()]

        running = asyncio.create_task(asyncio.to_thread(Prebuild(settings, certificate).run))
        await wait_for_prebuild(settings)
        async with opened(settings) as host:
            machine = await host.launch(new_sandbox_id(), Size())
            assert machine.source == "base_snapshot"
            trusted = await output_of(machine.agent, "cat /usr/local/share/ca-certificates/*")
            assert trusted == certificate.strip()

            # Closing also ends the pool's clones.
            host.set_pool(Size(), 1)
            await eventually(lambda: host.pool_ready)
        assert list(layout.machines.iterdir()) == [machine.resources.files.folder]
        await running
