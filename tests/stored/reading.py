"""Where the fixtures are, and the facts that this release reads from stored data."""

import hashlib
import json
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import msgspec

from sandlot_cli.stack import data_folder
from sandlot_shared import events, layers
from sandlot_shared.recipes import Recipe
from sandlot_shared.store import (
    host_lists,
    quotas,
    sandboxes,
    secrets,
    snapshots,
    templates,
    tenants,
    variables,
    webhooks,
)
from sandlot_shared.wire.network import Injection, NetworkPolicy
from sandlot_snapshotter import manifest
from sandlot_worker import records
from sandlot_worker.machines import layout
from sandlot_worker.machines.records import MachineFiles

FIXTURES = sorted(Path(__file__).parent.glob("v[0-9]*"))

# Every fixture was written with these, so they can never change.
REGION = "local"
TENANT = "acme"
KEY = bytes(range(32))
API_KEY = "e2b_" + "0" * 40
MACHINE = "m1"


def plain(value):
    return json.loads(msgspec.json.encode(value))


def recorded(fixture, name):
    return json.loads((fixture / "facts" / f"{name}.json").read_bytes())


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


def versions():
    return {
        "events": events.SCHEMA_VERSION,
        "manifest": manifest.VERSION,
        "layer": layers.FORMAT,
        "worker_records": records._VERSION,
        "worker_folder": layout.FORMAT,
        "data_folder": data_folder.FORMAT_VERSION,
    }


def omitted_defaults():
    """These are stored without their defaults, so a new default would change old events."""
    samples = events.Options(), Recipe(), NetworkPolicy(), Injection("example.com", "token")
    return plain({type(each).__name__: msgspec.structs.asdict(each) for each in samples})


async def projection_facts(store):
    tenant_id = await tenants.find_tenant(store, TENANT)
    ids = [row[0] for row in await store.pool.fetch("SELECT id FROM sandboxes ORDER BY id")]
    found = [await sandboxes.load(store, each) for each in ids]
    operation_ids = [row[0] for row in await store.pool.fetch("SELECT id FROM operations")]
    operations = sorted(await sandboxes.operations(store, operation_ids), key=lambda each: each.id)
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
    return {
        "tenant_id": tenant_id,
        "env": await variables.load_env(store, KEY, web.id),
        "secrets": await secrets.values(store, KEY, tenant_id, ["token"]),
    }


async def configured_facts(store):
    tenant_id = await tenants.find_tenant(store, TENANT)
    # Whatever this host's clock says.
    await store.pool.execute("UPDATE webhooks SET due_at = now()")
    (claim,) = await webhooks.claim_due(store, KEY, timedelta(0))
    facts = {
        "quota": (await quotas.account(store, tenant_id)).quota,
        "host_lists": await host_lists.load(store),
        "webhooks": await webhooks.describe_all(store, tenant_id),
        "webhook_secret": claim.secret,
        "deliveries": await webhooks.deliveries(store, tenant_id, "audit", None, 10),
    }
    return plain(facts)


def layer_facts(shelf, layer_id):
    description = shelf.describe(layer_id)
    paths = [shelf.folder(layer_id) / name for name in manifest.FILES]
    digests = {e.name: hashlib.sha256(e.read_bytes()).hexdigest() for e in paths if e.exists()}
    return plain({"sha256": digests, "size": description.size, "platform": description.platform})


def worker_layout(data_dir):
    return layout.Layout(SimpleNamespace(data_dir=str(data_dir)))


def machine_files(data_dir):
    return MachineFiles(worker_layout(data_dir), MACHINE)
