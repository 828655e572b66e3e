import asyncio
import time
from contextlib import asynccontextmanager, suppress

import pytest

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol.calls import AttachCommand, Exit, SendInput
from tests.chaos.hosts import frozen
from tests.guest.support import Guest

LEAST_TIMEOUT_S = 6


@asynccontextmanager
async def paused(machine):
    await machine.pause()
    yield
    await machine.resume()


@asynccontextmanager
async def stopped(machine):
    """On any VMM the guest's clock then runs on, as in Firecracker's pause."""
    with frozen([machine.pid]):
        yield


async def across_a_halt(machine, halted, timeout_s, halt_s):
    """How a command ends that is let go just after the halt, and for how long the VM ran."""
    guest, began_at = Guest(machine.agent), time.monotonic()
    command_id = await guest.start("read", open_input=True, timeout_s=timeout_s)
    async with halted(machine):
        await asyncio.sleep(halt_s)
    with suppress(RequestError):  # One that has timed out takes no input.
        await guest.ask(SendInput(command_id, "key", b"\n"))
    end = (await guest.ask(AttachCommand(command_id))).last
    return end, time.monotonic() - began_at - halt_s


@pytest.mark.parametrize("halted", [paused, stopped])
async def test_paused_time_does_not_count_against_a_timeout(launch, halted):
    machine = await launch()
    guest = Guest(machine.agent)
    # In the lab these steps alone take many seconds, and the timeout must have room for them.
    _, usual_s = await across_a_halt(machine, halted, None, 0)
    timeout_s = max(LEAST_TIMEOUT_S, 3 * usual_s)
    doomed = await guest.start(None, argv=["sleep", "3600"], timeout_s=timeout_s)
    end, ran_s = await across_a_halt(machine, halted, timeout_s, timeout_s + 1)
    assert end == Exit("exited", 0), f"the VM ran for {ran_s:.1f} s of {timeout_s:.1f} s"
    assert (await guest.ask(AttachCommand(doomed))).last == Exit("timed_out", 137)
