"""Work in bulk, beside the same on an earlier commit. The workers are SIMULATED: no VM runs."""

import asyncio
import random
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import tenacity
import uvloop

from bench.samples import Samples, alternating
from bench.scale import load
from bench.scale.control_plane import ControlPlane
from bench.scale.load import Cost
from bench.scale.workers import HEARTBEAT_S, WORKERS
from sandlot_cli.output import print_table

_BATCH, _BATCHES = 1000, 5
_QUEUEING_TENANTS = 10
_WARM_UP_S, _LOAD_S = 1, 6
_PROGRAMS = ("api", "scheduler", "second-scheduler", "postgres", "nats", "workers", "clients")
_IS_SETTLED = """
    SELECT (SELECT count(*) FROM queue) = $1 AND NOT EXISTS (
        SELECT FROM events WHERE position IS NULL
        UNION ALL SELECT FROM cell WHERE published_position < numbered_position
    )
"""


def measure(samples: Samples, folder: Path, before: str, rounds: int) -> None:
    """The two commits take turns, each with the other's services stopped."""
    costs = defaultdict[str, Cost](Cost)
    with ExitStack() as cleanup:
        now = ControlPlane(folder / "now", cleanup)
        planes = {"before": ControlPlane(folder / "before", cleanup, before), "now": now}
        for name in alternating(planes, max(1, rounds // 18)):
            with (plane := planes[name]).running():
                uvloop.run(costs[f"{name}: a heartbeat"].add(plane, _rest))
                uvloop.run(_singles(plane, costs[f"{name}: an operation"]))
                uvloop.run(_lone_creates(samples, plane, f"simulated, {name}: create", rounds))
        with now.running("second-scheduler"):
            uvloop.run(_singles(now, costs["two schedulers: an operation"]))
        with now.running():
            for _ in range(_BATCHES):
                uvloop.run(costs["a sandbox of a batch"].add(now, partial(_batch, now)))
                _settle(now, queued=0)
            held = _BATCHES * _BATCH // WORKERS
            uvloop.run(costs[f"a heartbeat with {held} sandboxes"].add(now, _rest))
            _beside_a_queue(samples, now, rounds)
    _print_costs(costs)
    earlier, single = costs["before: an operation"].per_s, costs["now: an operation"].per_s
    batched = costs["a sandbox of a batch"].per_s
    samples.judge("simulated: operations a second, now / before", single / earlier, at_least=3)
    samples.judge(
        "simulated: a batch's sandboxes / operations before", batched / earlier, at_least=6
    )
    samples.compare("simulated, now: create", "simulated, before: create", at_most=1)


async def _rest() -> int:
    """Returns the number of heartbeats."""
    await asyncio.sleep(HEARTBEAT_S)
    return WORKERS


async def _singles(plane: ControlPlane, cost: Cost) -> None:
    await load.create_and_delete(plane, _WARM_UP_S)
    await cost.add(plane, partial(load.create_and_delete, plane, _LOAD_S))


async def _batch(plane: ControlPlane) -> int:
    async with load.connected(plane) as connection:
        batch = await connection.carry_out("POST", "/v1/sandboxes/batch", {"count": _BATCH})
    assert len(batch["result"]["sandbox_ids"]) == _BATCH, batch["result"]["errors"][0]
    return _BATCH


async def _lone_creates(samples: Samples, plane: ControlPlane, name: str, rounds: int) -> None:
    async with load.connected(plane) as connection:
        await asyncio.sleep(0.5)  # Until the burst before it is over.
        for _ in range(2 * rounds):
            # Otherwise the calls would fall into step with the heartbeats.
            await asyncio.sleep(random.uniform(0, 0.02))
            with samples.timing(name) as lap:
                sandbox_id = await connection.create()
                lap()
                await connection.delete(sandbox_id)


def _beside_a_queue(samples: Samples, plane: ControlPlane, rounds: int) -> None:
    """Each other tenant has a quota of one sandbox, so its batch waits."""

    async def fill(key: str) -> None:
        async with load.connected(plane, key) as connection:
            await connection.create()
            body = {"count": _BATCH, "queue_timeout_s": 3600}
            await connection.call("POST", "/v1/sandboxes/batch", body)

    queued = _QUEUEING_TENANTS * _BATCH
    alone, beside = (f"simulated: create beside {count} queued" for count in (0, queued))
    uvloop.run(_lone_creates(samples, plane, alone, 2 * rounds))
    for key in plane.new_tenants({f"other-{n}": 1 for n in range(_QUEUEING_TENANTS)}):
        uvloop.run(fill(key))
    _settle(plane, queued)
    uvloop.run(_lone_creates(samples, plane, beside, 2 * rounds))
    samples.compare(beside, alone, at_most=1.3)


@tenacity.retry(wait=tenacity.wait_fixed(0.3), stop=tenacity.stop_after_delay(300), reraise=True)
def _settle(plane: ControlPlane, queued: int) -> None:
    assert plane.value_of(_IS_SETTLED, queued)


def _print_costs(costs: dict[str, Cost]) -> None:
    def per_unit(cost: Cost, seconds: dict[str, float], names: tuple[str, ...]) -> list[str]:
        return [f"{seconds[each] / cost.count * 1000:.3f}" for each in names]

    waiting = ("api", "scheduler", "second-scheduler")
    cpu = [
        (name, f"{cost.per_s:.0f}", *per_unit(cost, cost.cpu_s, _PROGRAMS))
        for name, cost in costs.items()
    ]
    waits = [
        (
            name,
            *per_unit(cost, cost.lock_wait_s, waiting),
            f"{cost.wal_bytes / cost.count / 1024:.1f}",
        )
        for name, cost in costs.items()
    ]
    print_table([("MILLISECONDS OF CPU FOR", "A SECOND", *map(str.upper, _PROGRAMS)), *cpu])
    print()
    print_table(
        [("MILLISECONDS OF LOCK WAITS FOR", *map(str.upper, waiting), "KIB OF WAL"), *waits]
    )
