"""What a key's scope and its end mean for a sandbox that runs."""

import base64
import hashlib
import json
from contextlib import ExitStack

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from sandlot import Client, OperationFailedError
from tests.sandbox_io.test_ports import fetch, socket_to
from tests.sandbox_io.test_ports import site as site
from tests.support import DIRECT


def http_with(stack, key):
    headers = {"Authorization": f"Bearer {key.key}", "X-API-Key": key.key}
    return httpx.Client(base_url=stack.url, headers=headers, timeout=60, **DIRECT)


def signed_url(path, token):
    digest = hashlib.sha256(f"{path}:read::{token}".encode()).digest()
    signature = "v1_" + base64.b64encode(digest).decode().rstrip("=")
    return httpx.URL("/files", params={"path": path, "signature": signature})


def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            socket.recv(60)
    return closed.value.rcvd and closed.value.rcvd.code


def test_revoking_a_key_ends_its_streams_links_and_tokens(stack, client, site):
    key, path = client.keys.create("doomed"), f"/v1/sandboxes/{site.id}"
    site.run("truncate -s 1G /tmp/large")
    others_link = site.link(3000).url
    with http_with(stack, key) as http, ExitStack() as opened:

        def socket(tail):
            url, bearer = stack.url.replace("http", "ws"), http.headers["Authorization"]
            options = {"additional_headers": {"Authorization": bearer}, "proxy": None}
            made = opened.enter_context(connect(f"{url}{path}/{tail}", **options))
            assert json.loads(made.recv(60))["type"] in ("attached", "connected")
            return made

        link = http.post(f"{path}/ports/3000/links").json()["url"]
        e2b = http.get(f"/sandboxes/{site.id}").json()
        access = {"X-Access-Token": e2b["envdAccessToken"]}
        traffic = {"E2b-Traffic-Access-Token": e2b["trafficAccessToken"]}

        def statuses():
            answers = (
                fetch(link),
                fetch(site.port(3000).url, headers=traffic),
                http.get("/files?path=/etc/hosts", headers=access),
                http.get(signed_url("/etc/hosts", e2b["envdAccessToken"])),
            )
            return [each.status_code for each in answers]

        assert statuses() == [200] * 4
        shell = http.post(f"{path}/commands", json={"shell": "sleep 600", "pty": True}).json()["id"]
        terminal, tunnel = socket(f"commands/{shell}/terminal"), socket("ports/3000/tcp")
        visitor = opened.enter_context(socket_to(link))
        run = {"json": {"shell": "sleep 600"}, "headers": {"Accept": "text/event-stream"}}
        output = opened.enter_context(http.stream("POST", f"{path}/commands", **run))
        download = opened.enter_context(http.stream("GET", f"{path}/files?path=/tmp/large"))
        assert download.status_code == 200

        client.keys.revoke(key.id)
        assert [close_code(each) for each in (terminal, tunnel)] == [4401, 4401]
        close_code(visitor)
        assert b"unauthorized" in output.read()
        with pytest.raises(httpx.TransportError):
            download.read()
        assert statuses() == [403, 401, 401, 401]
    assert fetch(others_link).status_code == 200


def test_the_commands_for_keys_and_links(stack, site):
    made = json.loads(stack.cli("key", "create", "a\x1b[2J", "--expires-in=2d", "--json").stdout)
    assert f"{made['id']}   a\\x1b[2J" in stack.cli("key", "ls").stdout
    mistaken = stack.cli("key", "revoke", made["key"], check=False)
    assert mistaken.returncode and made["key"] not in mistaken.stderr
    assert stack.cli("key", "revoke", made["id"], "--cascade").stdout.split() == [made["id"]]
    link = site.link(3000)
    assert link.id in stack.cli("link", "ls", site.id).stdout
    with socket_to(link.url) as visitor:
        stack.cli("link", "revoke", site.id, link.id)
        close_code(visitor)
    assert link.id not in [each.id for each in site.links()]


def test_a_read_key_gets_no_token_and_no_word_of_a_failed_build(stack, client, site):
    with pytest.raises(OperationFailedError, match="from-inside"):
        client.templates.build(
            "broken", image="base", start="echo from-inside; false", ready="false"
        )
    with http_with(stack, key := client.keys.create(scopes=["read"])) as http:
        assert "Token" not in http.get(f"/sandboxes/{site.id}").raise_for_status().text
        (build,) = http.get("/v1/operations?template=broken").json()["items"]
        assert build["error"]["code"] == "build_failed"
        history = http.get(f"/v1/events?operation_id={build['id']}").text
        assert "build.output" in history
        assert (
            "from-inside"
            not in f"{build} {history} {http.get('/v1/operations/' + build['id']).text}"
        )
        assert http.get(f"/v1/sandboxes/{site.id}/metrics").is_success
    with Client(stack.url, key.key) as reader:
        assert "from-inside" not in str(list(reader.events()))
