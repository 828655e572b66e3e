"""Many more creates at once than the pool holds."""

import asyncio
from collections.abc import Callable

from bench.bare import BareVmm
from bench.samples import Samples
from bench.stack import Stack
from sandlot import AsyncClient, AsyncSandbox
from sandlot_shared.domain.sizes import Size

CREATES = 100
POOL = 20


def measure(samples: Samples, bare: BareVmm, stack: Stack, rounds: int) -> None:
    """`stack` has a pool of `POOL`."""
    name = f"{CREATES} creates at once"
    for _ in range(rounds):
        _wait_for_pools(stack, bare)
        with samples.timing(name) as lap:
            asyncio.run(_burst(stack, lap))
        _wait_for_pools(stack, bare)
        with samples.timing(f"{name}, bare VMM") as lap:
            bare.launch_at_once(CREATES, lap)
    samples.compare(name, f"{name}, bare VMM", at_most=1.3)


async def _burst(stack: Stack, lap: Callable[[], None]) -> None:
    async with AsyncClient(stack.url, stack.api_key) as client:
        creates = [AsyncSandbox.create(client=client) for _ in range(CREATES)]
        boxes = await asyncio.gather(*creates)
        lap()
        await asyncio.gather(*(box.delete() for box in boxes))


def _wait_for_pools(stack: Stack, bare: BareVmm) -> None:
    bare.fill_pool(Size(), POOL)
    stack.wait_for_pool()
