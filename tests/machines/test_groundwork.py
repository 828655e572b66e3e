"""The base snapshot that `sandlot up` builds for a new worker."""

import asyncio

from sandlot_shared.egress.authority import root_certificate
from sandlot_shared.sizes import Size
from sandlot_worker.machines import Groundwork, wait_for_groundwork
from sandlot_worker.machines.layout import Layout
from tests.vm_fixtures import eventually, new_sandbox_id, opened, output_of, temporary_host_settings


async def test_a_worker_waits_for_it_and_finds_a_base_unless_it_was_given_up():
    certificate = root_certificate(bytes(32))
    with temporary_host_settings() as settings:
        layout, groundwork = Layout(settings), Groundwork(settings, certificate)
        laying = asyncio.create_task(asyncio.to_thread(groundwork.lay))
        await eventually(lambda: any(layout.machines.glob("*/process.json")))
        groundwork.give_up()
        await laying
        assert not [*layout.machines.iterdir(), *layout.bases.iterdir(), *layout.disks.iterdir()]

        laying = asyncio.create_task(asyncio.to_thread(Groundwork(settings, certificate).lay))
        await wait_for_groundwork(settings)
        async with opened(settings) as host:
            machine = await host.launch(new_sandbox_id(), Size())
            assert machine.source == "base_snapshot"
            trusted = await output_of(machine.agent, "cat /usr/local/share/ca-certificates/*")
            assert trusted == certificate.strip()

            # Closing also ends a clone that waits for its order.
            host.set_pool(Size(), 1)
            await eventually(lambda: host.pool_ready)
            host.expect(new_sandbox_id())
        assert list(layout.machines.iterdir()) == [machine.parts.files.folder]
        await laying
