import os
import platform

from tests.vm_fixtures import output_of


async def test_the_guest_has_the_architecture_that_was_asked_for(host, launch):
    wanted = os.environ.get("SANDLOT_GUEST_ARCHITECTURE") or platform.machine()
    machine = await launch()
    assert await output_of(machine.agent, "uname -m") == wanted
    assert host.platform.architecture == wanted
