"""Sandboxes that wait during the upgrade get the rows that an append would give them."""

from importlib import resources

import asyncpg
import msgspec
from msgspec.structs import replace

from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure, Spec
from sandlot_shared.domain.sandbox.capacity import demand_of
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.store.projections import queue
from tests.unit.domain.model import WORKER, Model

SCRIPTS = resources.files("sandlot_shared.store.log") / "migrations"
OLD_ROW = """
    INSERT INTO sandboxes (id, tenant_id, state, metadata, created_at, waiting_since, document)
    VALUES ($1, $2, $3, '{}', now(), $4, $5)
"""


def waiting_sandboxes():
    forking = Model(queue_timeout_s=1.5)
    forking.request(
        "fork", children=("sbchild",), child_spec=Spec(template="base", queue_timeout_s=1)
    )
    waking = Model(snapshot_id="sn1").running().suspended()
    waking.request("wake", memory=False)
    failed, restoring, lost = (
        Model(on_worker_lost=action).running() for action in ("fail", "restore", "restore")
    )
    for model in restoring, lost:
        model.stored("snapshot")
    for model in failed, restoring:
        model.report(phase=Phase.STOPPED, failure=Failure(Cause.VM_LOST, ""))
    failed.request("wake", memory=False)
    lost.apply(Lose(WORKER, "oplost"))
    models = forking, waking, failed, restoring, lost
    return [replace(model.sandbox, id=f"sb{number}") for number, model in enumerate(models)]


async def test_those_that_wait_keep_their_places(servers):
    sandboxes = waiting_sandboxes()
    connection = await asyncpg.connect(servers.new_database())
    try:
        for name in sorted(each.name for each in SCRIPTS.iterdir() if each.name < "0015"):
            await connection.execute((SCRIPTS / name).read_text())
        for each in sandboxes:
            columns = each.id, each.tenant_id, each.state, each.waiting.requested_at
            await connection.execute(OLD_ROW, *columns, msgspec.json.encode(each).decode())
        await connection.execute((SCRIPTS / "0016_demands.sql").read_text())
        rows = await connection.fetch("SELECT * FROM queue ORDER BY target_id")
        planned = await connection.fetch("SELECT id, tenant_id FROM planned_children")
    finally:
        await connection.close()

    for row, sandbox in zip(rows, sandboxes, strict=True):
        demand = demand_of(sandbox)
        ((joined,),) = queue.rows(None, demand)[0].values
        keys = [demand.target_id, demand.tenant_id, joined["shape"]]
        assert list(row[:-1]) == [*keys, demand.requested_at, demand.deadline]
        assert msgspec.json.decode(row["demand"], type=type(demand)) == demand
    assert [tuple(row) for row in planned] == [("sbchild", "tn1")]
