"""How many of a worker's sandboxes a drain moves at a time, and where to."""

import pytest
from msgspec.structs import replace

from sandlot_scheduler.controllers.deadlines import Deadlines
from sandlot_scheduler.controllers.orders import OrderSender
from sandlot_scheduler.controllers.router import Controllers
from sandlot_scheduler.fleet.drains import Drainer
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.state import workers
from tests.store.samples import STATUS
from tests.store.steps import start


@pytest.fixture
def drains(store, bus):
    settings = SchedulerSettings(database_url="", nats_url="", encryption_key_file="")
    orders = OrderSender(settings, store, bus, key := bytes(32))
    return Drainer(store, Controllers(store, orders, Deadlines(settings, store, bus), key))


async def test_an_operators_drain_takes_four_and_a_leaving_host_all(store, drains):
    for _ in range(7):
        await start(store)

    async def being_suspended():
        await drains.advance()
        held = await sandboxes.reserved_on(store, "w1")
        return sum(bool(each.active and each.active.kind == "suspend") for each in held)

    assert await being_suspended() == 0
    await workers.set_draining(store, "w1", True)
    assert [await being_suspended() for _ in range(2)] == [4, 4]
    await workers.record_heartbeat(store, "w1", replace(STATUS, draining=True), live=True)
    assert await being_suspended() == 7


async def test_precopies_spread_over_the_fleet_and_end_when_the_host_leaves(store, drains):
    for _ in range(5):
        await start(store)
    for worker_id in ("w2", "w3"):
        await workers.record_heartbeat(store, worker_id, STATUS, live=True)
    await workers.set_draining(store, "w1", True)

    async def active():
        await drains.advance()
        return [each.active for each in await sandboxes.reserved_on(store, "w1") if each.active]

    for _ in range(2):
        assert sorted(each.destination for each in await active()) == ["w2", "w2", "w3", "w3"]
    await workers.record_heartbeat(store, "w1", replace(STATUS, draining=True), live=True)
    assert [each.kind for each in await active()] == ["suspend"] * 5
