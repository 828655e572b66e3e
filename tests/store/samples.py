import json

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import WorkerStatus
from sandlot_shared.store.connect import AGGREGATES
from sandlot_shared.store.projections import writes

TABLES = writes.tables(AGGREGATES)
# A holder that has given everything back keeps its rows, which a rebuild omits.
CAPACITY = """(
    SELECT holder, sum(slots_used) AS slots, sum(memory_used_mib), sum(disk_used_mib) AS disk_mib
    FROM capacity GROUP BY holder HAVING sum(slots_used) <> 0 OR sum(disk_used_mib) <> 0
) AS capacity"""
STATUS = WorkerStatus(
    address="127.0.0.1:1",
    vmm="qemu",
    vmm_version="7.2",
    accelerator="tcg",
    architecture="x86_64",
    cpu="some CPU",
    compatibility="here",
    slots=10,
    memory_mib=8192,
    largest=Size(4, 4096, 8192),
    templates=("base",),
    pool_ready=0,
    pool_target=0,
    encrypts_layers=True,
)


async def projection_rows(connection):
    query = "SELECT * FROM {} ORDER BY 1, 2"
    return {
        table: [_parsed(row) for row in await connection.fetch(query.format(source_of(table)))]
        for table in TABLES
    }


def source_of(table):
    """Which stripe holds a tenant's use, and who has claimed a demand, is left to chance."""
    queue = "(SELECT target_id, tenant_id, shape, requested_at, deadline, demand FROM queue) queue"
    return {"capacity": CAPACITY, "queue": queue}.get(table, table)


def _parsed(row):
    """JSON counts by its value, in which 1 is 1.0."""
    return [
        json.loads(value) if isinstance(value, bytes | str) and value[:1] in (b"{", "{") else value
        for value in row
    ]
