import json

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import WorkerStatus
from sandlot_shared.store.connect import AGGREGATES
from sandlot_shared.store.projections import writes

TABLES = writes.tables(AGGREGATES)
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
    return {
        table: [
            _parsed(row)
            for row in await connection.fetch(f"SELECT * FROM {table} ORDER BY 1, 2")
            # A holder that has given everything back keeps a row of zeros, which a rebuild omits.
            if table != "capacity" or any(row[1:])
        ]
        for table in TABLES
    }


def _parsed(row):
    """JSON counts by its value, in which 1 is 1.0."""
    return [
        json.loads(value) if isinstance(value, bytes | str) and value[:1] in (b"{", "{") else value
        for value in row
    ]
