"""Real operations and events against the unions in the served OpenAPI document."""

from copy import deepcopy
from typing import get_args

import pytest
from jsonschema import Draft202012Validator

from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import TYPES, cloud_event
from sandlot_shared.store import open_store
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log import history
from sandlot_shared.store.log.audit import OPERATOR
from sandlot_shared.store.projections import operations
from tests.limits.conftest import lone_api
from tests.stored import configured, histories
from tests.stored.reading import REGION, TENANT, plain

KINDS = set(get_args(wire.OperationKind))


@pytest.fixture(scope="module")
async def document(servers, tmp_path_factory):
    async with lone_api(servers, tmp_path_factory.mktemp("api")) as api:
        return (await api.http.get("/openapi.json")).raise_for_status().json()


@pytest.fixture(scope="module")
async def recorded(servers):
    """What this release writes, as the API shows it."""
    opened = await open_store(servers.new_database(), REGION)
    try:
        await histories.fill(opened)
        await configured.fill(opened)
        return await as_served(opened)
    finally:
        await opened.close()


async def as_served(database):
    tenant_id = await tenants.find_tenant(database, TENANT)
    scans = [await history.scan(database, each, limit=10_000) for each in (tenant_id, OPERATOR)]
    listed = await operations.search(database, tenant_id, limit=10_000)
    return {
        "CloudEvent": plain([cloud_event(each, REGION) for scan in scans for each in scan.events]),
        "Operation": plain([operation for _, operation in listed]),
    }


def rejected(document, name, values):
    schema = {"$ref": f"#/components/schemas/{name}", "components": document["components"]}
    validator = Draft202012Validator(schema)
    return [each for each in values if not validator.is_valid(each)]


def without_unknown_fields(document):
    """The document allows more fields, for other releases. This release must send none."""
    closed = deepcopy(document)
    for schema in closed["components"]["schemas"].values():
        if "properties" in schema:
            schema["additionalProperties"] = False
    return closed


def test_operations_of_every_kind_have_the_documented_result(document, recorded):
    found = recorded["Operation"]
    assert {each["kind"] for each in found if each["state"] == "succeeded"} == KINDS
    assert rejected(without_unknown_fields(document), "Operation", found) == []


def test_events_of_every_type_have_the_documented_data(document, recorded):
    found = recorded["CloudEvent"]
    assert {each["type"] for each in found} == TYPES.keys()
    assert {e["data"]["kind"] for e in found if e["type"] == "operation.requested"} == KINDS
    assert rejected(without_unknown_fields(document), "CloudEvent", found) == []


async def test_what_earlier_releases_stored_is_valid_too(document, store):
    found = await as_served(store)
    assert found["CloudEvent"] and found["Operation"]
    assert rejected(document, "CloudEvent", found["CloudEvent"]) == []
    # The first fixtures' fork was given a made-up result, which no scheduler has ever written.
    real = [each for each in found["Operation"] if "children" not in (each["result"] or {})]
    assert rejected(document, "Operation", real) == []


@pytest.mark.parametrize(
    ("tag", "path", "wrong"),
    [
        ("create", "result.source", 5),
        ("fork", "result.sandbox_ids", "sb1"),
        ("build", "result", {"snapshot_id": "sn1"}),
        ("copy", "kind", "no_such_kind"),
        ("sandbox.placed", "data.epoch", "1"),
        ("sandbox.placed", "type", "sandbox.created"),
        ("sandbox.placed", "dataschema", "urn:sandlot:event:sandbox.created:1"),
        ("sandbox.failed", "data.failure.cause", "no_such_cause"),
        ("snapshot.created", "data.snapshot.layer", None),
        ("operation.requested", "data.options.memory", "yes"),
        ("operation.requested", "data.kind", "fork"),
        ("operation.succeeded", "data.result.frozen_ms", "long"),
    ],
)
def test_a_wrong_field_is_rejected(document, recorded, tag, path, wrong):
    name, field = ("CloudEvent", "type") if "." in tag else ("Operation", "kind")
    real = (each for each in recorded[name] if each[field] == tag)
    value = holder = deepcopy(next(e for e in real if e.get("state", "succeeded") == "succeeded"))
    assert rejected(document, name, [value]) == []
    *parents, last = path.split(".")
    for parent in parents:
        holder = holder[parent]
    holder[last] = wrong
    assert rejected(document, name, [value]) == [value]
