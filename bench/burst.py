"""Many more creates at once than the pool holds."""

import asyncio
from collections.abc import Callable

from bench.bare import Bare
from bench.samples import Samples
from bench.stack import Stack
from sandlot import AsyncClient, AsyncSandbox
from sandlot_shared.sizes import Size

CREATES = 100
POOL = 20


def measure(samples: Samples, stack: Stack, bare: Bare, rounds: int) -> None:
    """`stack` has a pool of `POOL`."""
    name = f"{CREATES} creates at once"
    for _ in range(rounds):
        _settle(stack, bare)
        with samples.timing(name) as lap:
            asyncio.run(_burst(stack, lap))
        _settle(stack, bare)
        with samples.timing(f"{name}, bare VMM") as lap:
            bare.launch_at_once(CREATES, lap)
    bare.empty_pool()
    samples.compare(name, f"{name}, bare VMM", at_most=1.3)


async def _burst(stack: Stack, lap: Callable[[], None]) -> None:
    async with AsyncClient(stack.url, stack.api_key) as client:
        creates = [AsyncSandbox.create(client=client) for _ in range(CREATES)]
        boxes = await asyncio.gather(*creates)
        lap()
        await asyncio.gather(*(box.delete() for box in boxes))


def _settle(stack: Stack, bare: Bare) -> None:
    bare.fill_pool(Size(), POOL)
    stack.wait_for_pool()
