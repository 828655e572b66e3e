"""The control plane on a full store beside an empty one. Its workers are SIMULATED: no VM runs."""

import asyncio
import random
import time
from contextlib import ExitStack
from pathlib import Path

import asyncpg

from bench.samples import Samples
from bench.scale import fill
from bench.scale.control_plane import ControlPlane
from sandlot import AsyncClient, AsyncSandbox, Sandbox

_CLIENTS, _BURST_S = 16, 8
_TURNS = 3


def measure(samples: Samples, folder: Path, rounds: int) -> None:
    """The two stores take turns, each with the other's services stopped."""
    with ExitStack() as cleanup:
        full, empty = (ControlPlane(folder / name, cleanup) for name in ("full", "empty"))
        with full.running():
            models = fill.make_models(full)
        fill.copy_models(full, models)
        for _ in range(_TURNS):
            for name, plane in (("empty", empty), ("full", full)):
                with plane.running():
                    _time_calls(samples, plane, f"simulated, {name} store", rounds * 2)
        with full.running():
            samples.judge("simulated: operations a second", asyncio.run(_burst(full)))
            samples.judge("PostgreSQL: bare appends a second", asyncio.run(_bare_appends(full)))
            _time_restart(samples, full)
    for call in ("create", "get", "list"):
        full_name, empty_name = (f"simulated, {name} store: {call}" for name in ("full", "empty"))
        samples.compare(full_name, empty_name, at_most=1.5)


def _time_calls(samples: Samples, plane: ControlPlane, label: str, rounds: int) -> None:
    """Makes ten sandboxes first, so that a list has a full page in the empty store too."""
    own = [Sandbox.create(client=plane.client) for _ in range(10)]
    for _ in range(rounds):
        # Otherwise the calls would fall into step with the heartbeats.
        time.sleep(random.uniform(0, 0.02))
        with samples.timing(f"{label}: create") as lap, Sandbox.create(client=plane.client) as box:
            lap()
            with samples.timing(f"{label}: get") as other_lap:
                box.info()
                other_lap()
        with samples.timing(f"{label}: list") as lap:
            assert len(plane.client.sandboxes(limit=10)) == 10
            lap()
    for each in own:
        each.delete()


async def _burst(plane: ControlPlane) -> float:
    async def create_and_delete() -> int:
        async with await AsyncSandbox.create(client=client):
            return 2

    async with AsyncClient(plane.url, plane.api_key) as client:
        return await _rate(create_and_delete)


async def _bare_appends(plane: ControlPlane) -> float:
    """One durable row in each transaction, into a table with the log's indexes."""
    async with asyncpg.create_pool(plane.database_url, min_size=1, max_size=_CLIENTS) as pool:
        await pool.execute("CREATE TABLE bare (LIKE events INCLUDING ALL)")

        async def append() -> int:
            await pool.execute(
                "INSERT INTO bare (stream_id, version, tenant_id, type, schema_version, at, data)"
                " VALUES (gen_random_uuid(), 1, 't', 't', 1, now(), '{}')"
            )
            return 1

        return await _rate(append)


async def _rate(step) -> float:
    began = time.monotonic()

    async def repeat() -> int:
        done = 0
        while time.monotonic() < began + _BURST_S:
            done += await step()
        return done

    return sum(await asyncio.gather(*(repeat() for _ in range(_CLIENTS)))) / (
        time.monotonic() - began
    )


def _time_restart(samples: Samples, plane: ControlPlane) -> None:
    # PostgreSQL publishes a connection's counts when that ends.
    query = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'events'"
    plane.restart_scheduler()
    Sandbox.create(client=plane.client).delete()
    before = plane.value_of(query)
    with samples.timing("simulated, full store: scheduler's restart, until a create") as lap:
        plane.restart_scheduler()
        Sandbox.create(client=plane.client).delete()
        lap()
    plane.restart_scheduler()
    time.sleep(2)
    read = (plane.value_of(query) - before) / plane.value_of("SELECT count(*) FROM events")
    samples.judge("simulated: percent of the log that a restart reads", 100 * read, at_most=1)
