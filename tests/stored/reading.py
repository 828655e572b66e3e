"""Where the fixtures are, and the facts that this release reads from stored data."""

import hashlib
import json
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import msgspec

from sandlot_cli.stack.state import data_folder
from sandlot_shared.domain import events
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.protocol import layers
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.protocol.wire.network import Injection, NetworkPolicy
from sandlot_shared.store.config import (
    confinement,
    data_keys,
    defaults,
    host_lists,
    quotas,
    secrets,
    sync,
    tenants,
    webhooks,
)
from sandlot_shared.store.log import history, imported
from sandlot_shared.store.projections import operations as operation_store
from sandlot_shared.store.projections import sandboxes, snapshots, templates
from sandlot_shared.store.state import create_keys, ownership, replications, variables
from sandlot_shared.store.state.record import reading
from sandlot_snapshotter import manifest
from sandlot_worker.microvm import layout
from sandlot_worker.microvm.records import MachineFiles
from sandlot_worker.microvm.volumes.drive import Drive
from sandlot_worker.sandboxes import records

FIXTURES = sorted(Path(__file__).parent.glob("v[0-9]*"))
# A database from when builds and copies were hidden sandboxes, with some of each under way.
BUILDERS = Path(__file__).parent / "builders"

# Every fixture was written with these, so they can never change.
REGION = "local"
PEER = "far"
TENANT = "acme"
KEY = bytes(range(32))
API_KEY = "e2b_" + "0" * 40
MACHINE = "m1"
DRIVE_CONTENT = b"a drive\n" * 512


def plain(value):
    return json.loads(msgspec.json.encode(value))


def recorded(fixture, name):
    return json.loads((fixture / "facts" / f"{name}.json").read_bytes())


def fixtures_with(name):
    """Those that are recent enough to have this file."""
    return [each for each in FIXTURES if (each / name).exists()]


def rows_of(fixture, table):
    lines = (fixture / "database" / f"{table}.jsonl").read_bytes().splitlines()
    columns, *rows = map(json.loads, lines)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def losses(old, new, path=""):
    """Where `new` lacks or has changed something of `old`. It may have gained fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{path}.{key} is lost" for key in old if key not in new]
        pairs = [(key, old[key], new[key]) for key in old if key in new]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        found, pairs = [], zip(range(len(old)), old, new, strict=True)
    else:
        return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]
    return found + [loss for key, *pair in pairs for loss in losses(*pair, f"{path}.{key}")]


def event_types():
    return {each.__struct_config__.tag: each for each in get_args(events.AnyEvent)}


def versions():
    return {
        "events": {name: each.schema_version for name, each in sorted(event_types().items())},
        "manifest": manifest.VERSION,
        "layer": layers.FORMAT,
        "worker_records": records._VERSION,
        "worker_folder": layout.FORMAT,
        "data_folder": data_folder.FORMAT_VERSION,
    }


def omitted_defaults():
    """These are stored without their defaults, so a new default would change old events."""
    samples = Recipe(), NetworkPolicy(), Injection("example.com", "token")
    defaults = {type(each).__name__: msgspec.structs.asdict(each) for each in samples}
    for options in events.OPTIONS_OF_KIND.values():
        fields = msgspec.structs.fields(options)
        defaults[options.__name__] = {e.name: e.default for e in fields if not e.required}
    return plain(defaults)


async def projection_facts(store):
    tenant_id = await tenants.find_tenant(store, TENANT)
    ids = [row[0] for row in await store.pool.fetch("SELECT id FROM sandboxes ORDER BY id")]
    found = [await sandboxes.load(store, each) for each in ids]
    operation_ids = [row[0] for row in await store.pool.fetch("SELECT id FROM operations")]
    operations = sorted(
        await operation_store.load_many(store, operation_ids), key=lambda each: each.id
    )
    listed = await snapshots.search(
        store, tenant_id, limit=100, before=None, sandbox_id=None, name=None
    )
    facts = {
        "sandboxes": [[e.id, e.spec.name, e.state, e.reserved_on, e.version] for e in found],
        "operations": [[e.id, e.kind, e.state, e.error and e.error.code] for e in operations],
        "snapshots": listed,
        "templates": await templates.describe(store, tenant_id, limit=100),
    }
    return plain(facts)


async def sealed_facts(store):
    tenant_id = await tenants.authenticate(store, API_KEY)
    web = await sandboxes.resolve(store, tenant_id, "web")
    of_data_key = {}
    if await store.pool.fetchval("SELECT EXISTS (SELECT FROM data_keys)"):
        of_data_key["data_key"] = (await data_keys.ensure(store, KEY, tenant_id)).hex()
    return of_data_key | {
        "tenant_id": tenant_id,
        "env": await variables.load_env(store, KEY, web.id),
        "secrets": await secrets.values(store, KEY, tenant_id, ["token"]),
    }


async def configured_facts(store):
    tenant_id = await tenants.find_tenant(store, TENANT)
    # Whatever this host's clock says.
    await store.pool.execute("UPDATE webhooks SET due_at = now()")
    (claim,) = await webhooks.claim_due(store, KEY, timedelta(0))
    web = await sandboxes.resolve(store, tenant_id, "web")
    facts = {
        "quota": (await quotas.account(store, tenant_id)).quota,
        "host_lists": await host_lists.load(store),
        "webhooks": await webhooks.describe_all(store, tenant_id),
        "webhook_secret": claim.secret,
        "deliveries": await webhooks.deliveries(store, tenant_id, "audit", None, 10),
        "defaults": await defaults.load(store, tenant_id),
        "record": list(await reading.search(store, KEY, web, reading.Query())),
    }
    return plain(facts)


async def peer_facts(store):
    """What the region knows of others, and what it would tell them."""

    async def column(query):
        return sorted(row[0] for row in await store.pool.fetch(query))

    tenant_id = await tenants.find_tenant(store, TENANT)
    offered = (await sync.read(store, KEY, PEER, sync.Cursor())).changes
    (theirs,) = await column("SELECT DISTINCT subject FROM imported_events")
    wanted = Filter(sandbox_id=theirs)
    scan = await history.scan(store, tenant_id, wanted, limit=100, with_imported=True)
    digests = await column("SELECT digest FROM create_keys")
    facts = {
        "offered": {f"{each.entry.kind} {each.entry.name}": each for each in offered},
        "sync_cursor": await sync.load_cursor(store, PEER),
        "confinement": await confinement.load(store, tenant_id),
        "keys": {each.id: each.state for each in await tenants.list_keys(store)},
        "claims_cursor": await ownership.cursor_of(store, PEER),
        "lost": sorted(await ownership.lost_regions(store)),
        "whereabouts": {
            each: (await ownership.whereabouts(store, each))._asdict()
            for each in await column("SELECT sandbox_id FROM sandbox_claims")
        },
        "replications": {
            each: (await replications.load(store, each))._asdict()
            for each in await column("SELECT sandbox_id FROM replications")
        },
        "imported": [[e.id, e.origin_region, history.decoded(e).event] for e in scan.events],
        "imported_up_to": await imported.read_up_to(store, theirs, PEER),
        "create_keys": await create_keys.standings(store, digests),
        "uncompared": [await create_keys.uncompared(store, each, 10) for each in (PEER, "gone")],
    }
    return plain(facts)


def drive_with(folder, content):
    (folder / "drive").write_bytes(content)
    return Drive("drive", folder / "drive", folder / "parents")


def layer_facts(layer_cache, layer_id):
    description = layer_cache.describe(layer_id)
    paths = [layer_cache.folder(layer_id) / name for name in manifest.FILES]
    digests = {e.name: hashlib.sha256(e.read_bytes()).hexdigest() for e in paths if e.exists()}
    return plain({"sha256": digests, "size": description.size, "platform": description.platform})


def worker_layout(data_dir):
    return layout.Layout(SimpleNamespace(data_dir=str(data_dir)))


def machine_files(data_dir):
    return MachineFiles(worker_layout(data_dir), MACHINE)
