"""Which operation each `Idempotency-Key` led to."""

from dataclasses import dataclass
from datetime import timedelta

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement, for_rows

RETENTION = timedelta(hours=24)


class KeyTaken(Exception):
    pass


@dataclass(frozen=True)
class Claim:
    tenant_id: str
    key: str
    fingerprint: str


def taking(claim: Claim, operation_id: str) -> Statement:
    """Takes the key. If another transaction has it, this waits, and fails once that commits."""
    insert = """
        INSERT INTO idempotency_keys
        SELECT item->>0, item->>1, item->>2, item->>3 FROM jsonb_array_elements($1) AS item
    """
    return for_rows(insert, [(claim.tenant_id, claim.key, claim.fingerprint, operation_id)])


async def earlier_operation_id(store: Store, claim: Claim) -> str | None:
    row = await store.pool.fetchrow(
        "SELECT fingerprint, operation_id FROM idempotency_keys WHERE tenant_id = $1 AND key = $2",
        claim.tenant_id,
        claim.key,
    )
    if row is None:
        return None
    # A null fingerprint matches any request. It is left by a migration that changed their format.
    if row["fingerprint"] not in (None, claim.fingerprint):
        raise RequestError(
            Code.IDEMPOTENCY_MISMATCH, "this Idempotency-Key was used for a different request"
        )
    return str(row["operation_id"])


async def forget_old(store: Store) -> None:
    await store.pool.execute(
        "DELETE FROM idempotency_keys WHERE created_at < now() - $1::interval", RETENTION
    )
