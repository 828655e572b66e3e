import json

import pytest

from sandlot_shared.protocol import wire
from tests.api_fixtures import Api, refused
from tests.stacks import eventually

INVALID = (400, "invalid_request")
UNSATISFIABLE = (422, "unsatisfiable")


@pytest.fixture(scope="module")
def api(stack):
    """As a tenant of its own, whose whole history is its key and one create."""
    with Api(stack, stack.new_tenant("careless")) as client:
        client.create(name="box")
        yield client


@pytest.fixture(autouse=True)
def nothing_changes(api):
    yield

    @eventually
    def unchanged():
        assert sum(each["type"] != "file.transferred" for each in api.history()) == 7

    unchanged()
    listed = api.get("/v1/sandboxes?include_deleted=true").json()["items"]
    assert [each["state"] for each in listed] == ["running"]


@pytest.mark.parametrize(
    ("body", "refusal", "mentions"),
    [
        (b'{"cpus": ', INVALID, "not valid JSON"),
        (b'{"name": "\xff"}', INVALID, "not valid JSON"),
        (b'{"metadata": {"a": "\\ud800"}}', INVALID, "not valid JSON"),
        (b"[" * 5000, INVALID, "object"),
        ({"cpu": 1}, INVALID, "cpu"),
        ({"cpus": 0}, INVALID, "cpus"),
        ({"cpus": "2"}, INVALID, "cpus"),
        ({"cpus": 10**30}, INVALID, "cpus"),
        ({"memory_mib": 1}, INVALID, "memory_mib"),
        ({"disk_mib": -1}, INVALID, "disk_mib"),
        ({"queue_timeout_s": 1e300}, INVALID, "queue_timeout_s"),
        ({"name": "a/b"}, INVALID, "name"),
        ({"name": "a\n"}, INVALID, "name"),
        ({"metadata": {"a": "\0"}}, INVALID, "metadata: holds a NUL"),
        ({"metadata": {"\0": "a"}}, INVALID, "metadata: holds a NUL"),
        ({"env": {"A": "\0"}}, INVALID, "env: holds a NUL"),
        ({"env": {"A=B": "c"}}, INVALID, "env"),
        ({"env": {"A": "x" * 200_000}}, INVALID, "limit of 131072"),
        ({"env": {"A": "\x01" * 100_000}}, INVALID, "limit of 131072"),
        ({"network": {"mode": "open"}}, INVALID, "network.mode"),
        ({"region": "mars"}, INVALID, "region"),
        ({"template": "absent"}, UNSATISFIABLE, "template"),
        ({"memory_mib": 1024**2}, UNSATISFIABLE, "memory_mib"),
        ({"disk_mib": 1024**2}, UNSATISFIABLE, "disk_mib"),
        ({"name": "x" * wire.MAX_BODY_BYTES}, (413, "too_large"), str(wire.MAX_BODY_BYTES)),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_create_is_refused(api, body, refusal, mentions):
    content = body if isinstance(body, bytes) else json.dumps(body)
    refused(api.post("/v1/sandboxes", content=content), *refusal, mentions)


def test_a_body_without_a_length_has_the_same_limit(api):
    chunks = (b" " * 65536 for _ in range(20))
    refused(api.post("/v1/sandboxes", content=chunks), 413, "too_large")


@pytest.mark.parametrize(
    ("body", "mentions"),
    [
        ({}, "exactly one"),
        ({"shell": "true", "argv": ["true"]}, "exactly one"),
        ({"argv": []}, "argv"),
        ({"argv": [""]}, "argv"),
        ({"argv": ["echo", "\0"]}, "argv: holds a NUL"),
        ({"shell": "x" * 200_000}, "limit"),
        ({"shell": "true", "timeout_s": 0}, "timeout_s"),
        ({"shell": "true", "user": "absent"}, "absent"),
        ({"shell": "true", "cwd": "/absent"}, "/absent"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_command_is_refused(api, body, mentions):
    refused(api.post("/v1/sandboxes/box/commands", json=body), *INVALID, mentions)


@pytest.mark.parametrize(
    ("target", "refusal", "mentions"),
    [
        ("POST /v1/sandboxes?wait=soon", INVALID, "wait"),
        ("POST /v1/sandboxes?wait=nan", INVALID, "wait"),
        ("POST /v1/sandboxes?wait=-1", INVALID, "wait"),
        ("POST /v1/sandboxes?idempotency_key=a", INVALID, "idempotency_key"),
        ("GET /v1/sandboxes?limit=0", INVALID, "limit"),
        ("GET /v1/sandboxes?state=asleep", INVALID, "state"),
        ("GET /v1/sandboxes?name=%00", INVALID, "NUL"),
        ("GET /v1/sandboxes?name=%ff", INVALID, "UTF-8"),
        ("GET /v1/sandboxes?cursor=x", INVALID, "cursor"),
        ("GET /v1/sandboxes?metadata=a", INVALID, "key=value"),
        ("GET /v1/sandboxes/a%00", INVALID, "NUL"),
        ("GET /v1/events?type=sandbox.eaten", INVALID, "type"),
        ("DELETE /v1/sandboxes", INVALID, "metadata"),
        ("DELETE /v1/sandboxes?metadata=a=b&nmae=box", INVALID, "nmae"),
        ("GET /v1/sandboxes/box/files", INVALID, "path"),
        ("PUT /v1/sandboxes/box/files?path=a&mode=9", INVALID, "mode"),
        ("GET /v1/sandboxes/box/files?path=absent", (404, "file_not_found"), "absent"),
        ("PUT /v1/sandboxes/box/files?path=/etc/x", (403, "permission_denied"), "/etc/x"),
        ("GET /v1/sandboxes/box/commands/absent", (404, "not_found"), "absent"),
        ("GET /v1/absent", (404, "not_found"), ""),
        ("PUT /v1/sandboxes", (405, "method_not_allowed"), ""),
    ],
)
def test_a_bad_target_is_refused(api, target, refusal, mentions):
    refused(api.request(*target.split()), *refusal, mentions)


def test_an_operation_without_options_takes_none(api):
    refused(api.post("/v1/sandboxes/box/pause", json={"force": True}), *INVALID, "force")
