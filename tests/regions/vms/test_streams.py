"""Files, streams, ports and E2B's routes of a sandbox in us, all through the api of eu."""

import asyncio
import base64
import hashlib
import io
import json
import os
import subprocess
import tarfile
from types import SimpleNamespace

import httpx
import pytest
from websockets.sync.client import connect

from sandlot import AsyncClient, AsyncSandbox, Sandbox
from sandlot_shared.store.config import tenants
from sandlot_shared.store.state import create_keys
from tests.api_fixtures import WAIT, Api, refused, succeeded
from tests.regions.link import Link
from tests.stacks import eventually
from tests.support import DIRECT
from tests.templates.images import save_image


@pytest.fixture(scope="module")
def box(stack):
    with Api(stack) as of_eu:
        box_id = of_eu.create(region="us")
        path = f"/v1/sandboxes/{box_id}"
        yield SimpleNamespace(id=box_id, path=path, url=stack.url + path)
        of_eu.do("delete", box_id)


@pytest.fixture
def curl(stack):
    def run(*arguments, **options):
        # It follows no redirect, and would print nothing for one.
        plain = ["curl", "-sS", "--fail-with-body", "--noproxy", "*"]
        key = ["-H", f"Authorization: Bearer {stack.api_key}"]
        done = subprocess.run([*plain, *key, *arguments], capture_output=True, **options)
        assert done.returncode == 0, (done.stderr, done.stdout[:500])
        return done.stdout

    return run


def test_curl_moves_files_and_archives(box, curl, api):
    content = os.urandom(3 * 2**20)
    written = json.loads(curl("-T", "-", f"{box.url}/files?path=in/a%FF", input=content))
    assert written["size_bytes"] == len(content)
    assert curl(f"{box.url}/files?path=in/a%FF") == content
    curl("-T", "-", f"{box.url}/archive?path=out", input=curl(f"{box.url}/archive?path=in"))
    with tarfile.open(fileobj=io.BytesIO(curl(f"{box.url}/archive?path=out"))) as archive:
        assert [archive.extractfile(e).read() for e in archive if e.isfile()] == [content]
    refused(api.get(f"{box.path}/files", params={"path": "none"}), 404, "file_not_found")


def test_curl_streams_a_commands_output(box, curl):
    body = json.dumps({"shell": "echo out; exit 3"})
    events = curl("-N", "-H", "Accept: text/event-stream", "-d", body, f"{box.url}/commands")
    assert b"event: stdout" in events and b'"exit_code":3' in events


def test_a_browser_attaches_to_a_terminal(stack, box, client):
    command = Sandbox.get(box.id, client=client).start("read line; echo got $line", pty=True)
    url = f"ws{box.url.removeprefix('http')}/commands/{command.id}/terminal"
    with connect(url, subprotocols=["sandlot", f"key.{stack.api_key}"], proxy=None) as terminal:
        terminal.send(b"this\n")
        *messages, last = terminal
    assert b"got this" in b"".join(each for each in messages if isinstance(each, bytes))
    assert json.loads(last)["exit_code"] == 0


def test_a_ports_link_works_at_either_region(stack, box, api):
    api.post(f"{box.path}/commands", json={"shell": "python3 -m http.server 8000 -d /etc"})
    link = httpx.URL(api.post(f"{box.path}/ports/8000/links", json={}).json()["url"])
    assert link.port == httpx.URL(stack.url).port

    @eventually
    def answers(url, host, status):
        assert httpx.get(f"{url}/passwd", headers={"Host": host}, **DIRECT).status_code == status

    for url in stack.url, stack.us.url:
        answers(url, link.host, 200)
        answers(url, f"8000-{box.id}.localhost", 403)


def test_e2bs_routes_reach_the_sandbox(stack, box):
    with httpx.Client(base_url=stack.url, timeout=120, **DIRECT) as http:
        path, key = f"/sandboxes/{box.id}", {"X-API-Key": stack.api_key}
        assert http.get(path, headers={"X-API-Key": "wrong"}).json()["code"] == 401
        token = http.post(f"{path}/connect", headers=key, json={}).json()["envdAccessToken"]
        inside = {"X-Access-Token": token}
        http.post("/files?path=note", headers=inside, files={"file": b"hi"}).raise_for_status()

        start = json.dumps({"process": {"cmd": "cat", "args": ["note"]}}).encode()
        output = http.post(
            "/process.Process/Start",
            headers=inside | {"Content-Type": "application/connect+json"},
            content=b"\0" + len(start).to_bytes(4) + start,
        )
        assert base64.b64encode(b"hi") in output.content

        digest = hashlib.sha256(f"note:read::{token}".encode()).digest()
        signed = {"path": "note", "signature": f"v1_{base64.b64encode(digest).decode()[:-1]}"}
        assert http.get("/files", params=signed).text == "hi"
        assert http.get("/files", params=signed | {"path": "other"}).status_code == 401


@pytest.mark.parametrize("lost", ["its start", "its output"])
async def test_a_command_runs_once_when_its_address_fails(stack, box, api, lost):
    script = "echo ran >> runs; echo one; until [ -e go ]; do sleep 0.1; done; echo two"
    api.run(box.id, "rm -f runs go")
    async with (
        Link(httpx.URL(stack.us.url).port).listening() as link,
        AsyncClient([f"http://127.0.0.1:{link.port}", stack.url], stack.api_key) as client,
    ):
        sandbox, heard = await AsyncSandbox.get(box.id, client=client), asyncio.Queue()
        link.loses_answers = lost == "its start"
        running = asyncio.ensure_future(sandbox.run(script, on_stdout=heard.put_nowait))
        if link.loses_answers:
            await asyncio.to_thread(api.run, box.id, "until [ -e runs ]; do sleep 0.1; done")
        else:
            await heard.get()
        link.cut()
        await sandbox.files.write("go", "")
        assert (await running).stdout == "one\ntwo\n"
        assert await sandbox.files.read("runs") == b"ran\n"


def test_a_command_or_a_file_marks_a_sandbox_as_in_use(stack, api):
    """That is what keeps it from being deleted as a duplicate."""
    tenant_id = stack.with_store(lambda store: tenants.identify(store, stack.api_key)).tenant_id

    def is_in_use(key):
        digest = create_keys.digest(tenant_id, key)
        return stack.with_store(lambda store: create_keys.standings(store, [digest]))[
            digest
        ].is_in_use

    @eventually
    def comes_into_use(key):
        assert is_in_use(key)

    for key, use in (
        ("a command", lambda box: api.run(box, "true")),
        ("a file", lambda box: api.put(f"/v1/sandboxes/{box}/files?path=a", content=b"a")),
    ):
        made = api.begin_create(headers={"Idempotency-Key": key}, params=WAIT)
        assert not is_in_use(key)
        use(succeeded(made)["sandbox_id"])
        comes_into_use(key)


@pytest.mark.soak_only
def test_curl_uploads_a_builds_image(stack, curl, us, tmp_path):
    build = us.post("/v1/templates/uploaded/builds", json={"upload": "image"})
    path = f"/v1/operations/{build.json()['id']}"
    curl("-T", save_image(tmp_path / "image.tar"), f"{stack.url}{path}/upload")
    succeeded(us.get(path, params=WAIT))
