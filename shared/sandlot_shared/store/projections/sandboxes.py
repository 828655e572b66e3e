"""The projection of sandboxes."""

from collections.abc import Sequence
from datetime import datetime

import msgspec

from sandlot_shared.domain.decider import Decision
from sandlot_shared.domain.errors import Cause, Code, RequestError
from sandlot_shared.domain.events import Event, SnapshotOptions
from sandlot_shared.domain.id_kinds import sibling_id
from sandlot_shared.domain.operations import Stage
from sandlot_shared.domain.placement import Demand, Reservation
from sandlot_shared.domain.sandbox import Sandbox, capacity, decide, evolve, timers
from sandlot_shared.domain.sandbox.decisions import Command
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.messages import Phase, Report
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.store.database import Store
from sandlot_shared.store.grouping import lookup
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.paging import Batch, Conditions, batch_of, within_bytes
from sandlot_shared.store.projections import queue, snapshots, volumes
from sandlot_shared.store.state import checkpoints, replications, variables
from sandlot_shared.store.statements import Statement, for_rows

decode = msgspec.json.Decoder(Sandbox).decode

_CHANGING = """
    name state metadata reserved_on waiting_since active_since document stage due_at at_rest
    idle_timeout_s checkpoint_every saved_as
""".split()  # noqa: SIM905
_UPSERT = f"""
    INSERT INTO sandboxes SELECT * FROM jsonb_populate_recordset(NULL::sandboxes, $1)
    ON CONFLICT (id) DO UPDATE SET {", ".join(f"{each} = excluded.{each}" for each in _CHANGING)}
"""
_IS_SHOWN = f"NOT starts_with(id, '{Kind.FILE_SERVER}')"
_HAS_WORD = """(
    starts_with(id, {0}) OR strpos(lower(concat_ws(
        chr(10), name, document->'spec'->>'template', document->'failure'->>'cause',
        (SELECT string_agg(key || '=' || value, chr(10)) FROM jsonb_each_text(metadata))
    )), lower({0})) > 0
)"""


class SandboxAggregate(Aggregate[Sandbox]):
    kind = Kind.SANDBOX
    tables = ("sandboxes",)

    async def load(self, store: Store, resource_id: str) -> Sandbox | None:
        return await _find(store, resource_id)

    async def decide(
        self, store: Store, state: Sandbox | None, command: Command, now: datetime
    ) -> Decision:
        # A sandbox without a layer has never been captured, so it has no snapshots.
        taken = await snapshots.taken_of(store, state.id) if state and state.layer else ()
        return decide(state, command, now, taken)

    def evolve(self, state: Sandbox | None, event: Event, at: datetime) -> Sandbox:
        return evolve(state, event, at)

    def rows(self, before: Sandbox | None, after: Sandbox) -> list[Statement]:
        columns = {
            "id": after.id,
            "tenant_id": after.tenant_id,
            "name": after.spec.name,
            "created_at": after.created_at,
            "state": after.state,
            "metadata": after.spec.metadata,
            "reserved_on": after.reserved_on,
            "waiting_since": after.waiting.requested_at if after.waiting else None,
            "active_since": after.active.started_at if after.active else None,
            "document": after,
            "stage": after.active.stage if after.active else None,
            "due_at": timers.due_at(after),
            "at_rest": _mark_at_rest(after),
            "idle_timeout_s": after.spec.timers.idle_timeout_s,
            "checkpoint_every": timers.default_checkpoint_interval(after),
            "saved_as": checkpoints.saved_as(after),
        }
        children = capacity.planned_children(before), capacity.planned_children(after)
        return [
            for_rows(_UPSERT, [columns]),
            *queue.planned_rows(after.tenant_id, *children),
            *snapshots.reserve_names(after.tenant_id, _wanted_names(before), _wanted_names(after)),
            *replications.rows(before, after),
            *variables.erase(_env_holders(before) - _env_holders(after)),
        ]

    def explain(self, constraint: str | None, state: Sandbox) -> RequestError | None:
        if constraint == "sandboxes_name":
            return RequestError(
                Code.NAME_TAKEN, f"name: another sandbox is called {state.spec.name}"
            )
        return snapshots.name_taken(constraint) or volumes.explain_guard(constraint)

    def demand(self, state: Sandbox) -> Demand | None:
        return capacity.demand_of(state)

    def reservation(self, state: Sandbox) -> Reservation | None:
        return capacity.reservation_of(state)

    def places_wanted(self, before: Sandbox | None, after: Sandbox) -> int:
        return capacity.places_wanted(before, after)


SANDBOXES = SandboxAggregate()


async def load(store: Store, sandbox_id: str) -> Sandbox:
    if (found := await _find(store, sandbox_id)) is None:
        raise _not_found(sandbox_id)
    return found


async def resolve(store: Store, tenant_id: str, reference: str) -> Sandbox:
    """Find a tenant's sandbox by id, else by name or id prefix among those not deleted."""
    by_id = await _find(store, reference) if is_id(reference, Kind.SANDBOX) else None
    if by_id and by_id.tenant_id == tenant_id:
        return by_id
    live = f"tenant_id = $1 AND state <> 'deleted' AND {_IS_SHOWN} AND"
    found = await _select(store, f"{live} name = $2", tenant_id, reference) or await _select(
        store, f"{live} id >= $2 AND id < $2 || '~' LIMIT 2", tenant_id, reference
    )
    if not found:
        raise _not_found(reference)
    if len(found) > 1:
        raise RequestError(
            Code.INVALID_REQUEST, f"more than one sandbox id starts with {reference}"
        )
    return found[0]


async def find_by_name(store: Store, tenant_id: str, name: str) -> Sandbox | None:
    """Unlike `resolve`, it also finds a file server."""
    live = "tenant_id = $1 AND state <> 'deleted' AND name = $2"
    return next(iter(await _select(store, live, tenant_id, name)), None)


async def search(
    store: Store,
    tenant_id: str,
    *,
    limit: int,
    before: tuple[datetime, str] | None = None,
    states: Sequence[str] = (),
    name: str | None = None,
    metadata: dict[str, str] | None = None,
    words: Sequence[str] = (),
    include_deleted: bool = False,
    template: str | None = None,
    created_since: datetime | None = None,
    oldest_first: bool = False,
) -> Batch[Sandbox]:
    """One page, newest first by default. `before` is the last item of the previous page."""
    where = Conditions()
    where.add("tenant_id = {}", tenant_id)
    where.add(_IS_SHOWN)
    where.add("state = ANY({})", list(states) or None)
    where.add("name = {}", name)
    where.add("{} IN (document->'spec'->>'template', document->'spec'->>'snapshot_id')", template)
    where.add("created_at >= {}", created_since)
    where.add("metadata @> {}", metadata or None)
    for word in words:
        where.add(_HAS_WORD, word)
    if not include_deleted and "deleted" not in states:
        where.add("state <> 'deleted'")
    else:
        where.add("document->>'departure' IS NULL")
    clause = where.page(before, limit + 1, oldest_first)
    query = f"SELECT created_at, id, document FROM sandboxes WHERE {clause}"
    order = "created_at, id" if oldest_first else "created_at DESC, id DESC"
    query = within_bytes(query, order, "document", wire.MAX_PAGE_BYTES)
    rows = await store.pool.fetch(query, *where.values)
    return batch_of(rows, limit, lambda row: decode(row["document"]))


async def of_all_tenants(store: Store, after_id: str, limit: int) -> list[Sandbox]:
    """Those that are not deleted, by id."""
    return await _select(
        store,
        f"state <> 'deleted' AND {_IS_SHOWN} AND id > $1 ORDER BY id LIMIT $2",
        after_id,
        limit,
    )


async def is_leaving(store: Store, sandbox_id: str) -> bool:
    """Whether a move, or the suspend that it begins with, is under way."""
    active = found.active if (found := await _find(store, sandbox_id)) else None
    is_for_move = active and active.kind == "suspend" and active.options.reason == "move"
    return bool(is_for_move or (found and found.moving_to))


async def metadata_of(store: Store, sandbox_ids: Sequence[str]) -> dict[str, dict[str, str]]:
    query = "SELECT id, metadata FROM sandboxes WHERE id = ANY($1)"
    return {e[0]: msgspec.json.decode(e[1]) for e in await store.pool.fetch(query, sandbox_ids)}


async def due(store: Store, now: datetime, active_since: datetime) -> list[Sandbox]:
    """Those with a timer that has run out, or an operation whose stage began by `active_since`."""
    return await _select(store, "due_at <= $1 OR active_since <= $2", now, active_since)


async def at_stage(store: Store, *stages: Stage) -> list[Sandbox]:
    return await _select(store, "stage = ANY($1)", stages)


async def live(store: Store) -> list[Sandbox]:
    """Every tenant's sandboxes that hold a worker or wait for one."""
    return await _select(store, "reserved_on IS NOT NULL OR waiting_since IS NOT NULL")


async def reserved_on(store: Store, worker_id: str) -> list[Sandbox]:
    return await _select(store, "reserved_on = $1", worker_id)


async def failed_writers_on_lost_workers(store: Store) -> list[Sandbox]:
    """Those that lease a volume for the sake of a disk on a worker that is lost or removed."""
    return await _select(
        store,
        f"""
        state = 'failed' AND document->>'instance' IS NOT NULL
            AND document->'failure'->>'cause' <> '{Cause.WORKER_LOST}'
            AND document->>'worker_id' NOT IN (SELECT id FROM workers WHERE NOT lost)
            AND id = ANY(ARRAY(
                SELECT writer_id FROM volumes
                WHERE writer_id IS NOT NULL AND document->'volume'->>'deleted_with' IS NULL
            ))
        """,
    )


async def out_of_sync(store: Store, worker_id: str, holdings: Sequence[Report]) -> list[Sandbox]:
    """The sandboxes about which a worker's heartbeat and the record may disagree."""
    return await _select(
        store,
        """
        id = ANY(ARRAY(
            SELECT id FROM unnest($2::text[], $3::text[], $4::float8[]) AS held (id, mark, idle_s)
            WHERE (
                SELECT mark IS NULL OR at_rest IS DISTINCT FROM mark OR idle_s >= idle_timeout_s
                FROM sandboxes WHERE sandboxes.id = held.id
            )
            UNION ALL
            SELECT id FROM sandboxes WHERE reserved_on = $1 AND id <> ALL($2)
        ))
        """,
        worker_id,
        [each.sandbox_id for each in holdings],
        [None if each.held else _mark(worker_id, each.rank, each.phase) for each in holdings],
        [each.idle_s for each in holdings],
    )


async def retired(store: Store, ids: Sequence[str]) -> list[str]:
    """Those of these ids whose whole stream was removed, or retired by a migration."""
    rows = await store.pool.fetch(
        """
        SELECT stream_id FROM events WHERE stream_id = ANY($1) AND version = 1 AND is_retired
        UNION ALL SELECT id FROM removed_streams WHERE id = ANY($1)
        """,
        ids,
    )
    return [row[0] for row in rows]


def _wanted_names(sandbox: Sandbox | None) -> dict[str, str]:
    """The names of the snapshots that it has yet to take, by their ids."""
    return {
        sibling_id(Kind.SNAPSHOT, each.id): each.options.name
        for each in (sandbox.operations if sandbox else ())
        if isinstance(each.options, SnapshotOptions) and each.options.name
    }


def _env_holders(sandbox: Sandbox | None) -> set[str]:
    """A fork holds its children's variables under its own id until it ends."""
    if sandbox is None:
        return set()
    forks = {each.id for each in sandbox.operations if each.kind == "fork"}
    return forks | {sandbox.id} if sandbox.spec.env_names and sandbox.state != "deleted" else forks


def _mark_at_rest(sandbox: Sandbox) -> str | None:
    """The report that its worker should give, or None while it has operations.

    `out_of_sync` compares a heartbeat with this in SQL, and loads only the sandboxes that differ.
    """
    if sandbox.operations or sandbox.worker_id is None:
        return None
    return _mark(sandbox.worker_id, (sandbox.epoch, sandbox.goal_version), sandbox.goal)


def _mark(worker_id: str, rank: tuple[int, int], phase: Phase) -> str:
    return f"{worker_id} {rank[0]} {rank[1]} {phase}"


async def _find(store: Store, sandbox_id: str) -> Sandbox | None:
    row = await lookup(store, "SELECT document FROM sandboxes WHERE id = $1", sandbox_id)
    return decode(row[0]) if row else None


async def _select(store: Store, clause: str, *values: object) -> list[Sandbox]:
    rows = await store.pool.fetch(f"SELECT document FROM sandboxes WHERE {clause}", *values)
    return [decode(row["document"]) for row in rows]


def _not_found(reference: str) -> RequestError:
    return RequestError(Code.NOT_FOUND, f"there is no sandbox {reference}")
