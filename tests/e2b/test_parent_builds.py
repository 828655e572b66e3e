"""Builds whose context the api sends on after it has answered."""

import gzip
from tarfile import REGTYPE

import httpx
import pytest
from tenacity import stop_after_delay

from sandlot import Sandbox
from tests.stack_fixtures import running_stack
from tests.stacks import eventually
from tests.support import DIRECT
from tests.templates.images import tar_of
from tests.unit.archives.samples import END, header


@pytest.fixture(scope="module")
def forgetful(internet):
    with running_stack(snapshot_cache_gib=0.001, **internet.settings) as started:
        yield started


def build(stack, name, context, copies=1, **start):
    """Returns its last status."""
    headers = {"X-API-Key": stack.api_key}
    with httpx.Client(base_url=stack.url, headers=headers, timeout=120, **DIRECT) as http:
        path = f"/templates/{name}/builds/"
        path += http.post("/v3/templates", json={"name": name}).json()["buildID"]
        link = http.get(f"/templates/{name}/files/{name}").json()["url"]
        http.put(link, content=gzip.compress(context, 1)).raise_for_status()
        steps = [{"type": "COPY", "args": ["note", "/note"], "filesHash": name}] * copies
        http.post(f"/v2{path}", json={"steps": steps, **start}).raise_for_status()

        @eventually
        def ended():
            status = http.get(f"{path}/status").json()
            assert status["status"] != "building"
            return status

        return ended.retry_with(stop=stop_after_delay(400))()


def test_a_copy_onto_a_template_that_the_worker_must_fetch_first(forgetful):
    @eventually
    def is_evicted():
        assert not list(forgetful.data_dir.glob("worker/volume/shelf/*/memory"))

    with forgetful.client() as client:
        client.templates.build(
            "parent", image="base", ready="echo parent > /var/tmp/inherited; sync"
        )
        is_evicted()
        context = tar_of(("note", REGTYPE, b"copied"))
        status = build(forgetful, "child", context, fromTemplate="parent")
        assert status["status"] == "ready", status
        assert list(client.events(type="build.fetched"))
        with Sandbox.create("child", client=client) as box:
            assert box.run("cat /var/tmp/inherited /note").stdout == "parent\ncopied"


@pytest.mark.soak_only
def test_contexts_that_pass_a_limit_only_together_fail_the_build(forgetful):
    status = build(forgetful, "crowded", header("note") * 2000 + END, copies=150)
    assert "more than 200000 entries" in status["reason"]["message"]
