import hashlib
import os
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from sandlot import Sandbox
from sandlot_api.ports import hostnames
from sandlot_api.ports.headers import HeaderRewriter
from sandlot_guest import protocol
from sandlot_shared.protocol import calls
from sandlot_worker.agent import requests
from sandlot_worker.agent.client import MAX_TUNNELS
from tests.api_fixtures import refused
from tests.stacks import eventually
from tests.support import DIRECT


@pytest.fixture(scope="module")
def site(client):
    with Sandbox.create(client=client) as box:
        box.files.write("server.py", Path(__file__).with_name("site.py").read_bytes())
        with box.stream("exec python3 server.py 2> log") as output:
            assert next(iter(output)).text.startswith("ready")
        yield box


def fetch(url, path="/", method="GET", headers=None, **options):
    """To loopback, as a browser does for any name under `localhost`."""
    url = httpx.URL(url)
    headers = {"Host": url.netloc.decode(), **(headers or {})}
    address = f"http://127.0.0.1:{url.port}{path}"
    return httpx.request(method, address, headers=headers, timeout=120, **DIRECT, **options)


def socket_to(url, **options):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port))
    return connect(f"ws{url[4:]}/reload", sock=connection, subprotocols=["hmr"], **options)


def test_a_port_is_private_until_it_is_made_public(site, stack, own_box):
    url, link = site.port(3000).url, site.link(3000).url
    assert url == f"http://3000-{site.id}.localhost:{httpx.URL(stack.url).port}"
    strangers = stack.new_tenant("visitor")
    for closed in (
        fetch(url),
        fetch(url, headers={"X-Sandlot-Key": strangers}),
        fetch(url, "/v1/sandboxes", headers={"Authorization": f"Bearer {stack.api_key}"}),
        fetch(link.replace("3000-", "4000-")),
        fetch(link.replace(site.id, own_box.id)),
        fetch(url.replace(site.id, "sbabsent")),
    ):
        refused(closed, 403, "permission_denied")
    with pytest.raises(InvalidStatus, match="403"):
        socket_to(url)
    seen = fetch(url, "/a%20b?c=%2F", headers={"X-Sandlot-Key": stack.api_key}).json()
    assert seen["path"] == "/a%20b?c=%2F" and stack.api_key not in str(seen)

    site.update(public_ports=[3000])
    assert site.port(3000).public and fetch(url).status_code == 200
    site.update(public_ports=[])
    assert fetch(url).status_code == 403 and fetch(link).status_code == 200


def test_a_link_expires_and_takes_its_sockets_with_it(site):
    link = site.link(3000, ttl_s=4).url
    with socket_to(link) as reloads, pytest.raises(ConnectionClosed):
        reloads.recv(60)
    assert fetch(link).status_code == 403


def test_the_longest_link_fits_a_label():
    name = hostnames.PortName(65535, "sb" + "a" * 32, hostnames.new_token())
    assert len(name.host("test").partition(".")[0]) <= 63
    assert hostnames.parse(name.host("test").upper(), "test") == name


def test_a_development_server_works_as_on_localhost(site):
    link, body = site.link(3000).url, os.urandom(3_000_000)
    assert fetch(link, method="POST", content=body).content == body
    login = fetch(link, "/login", headers={"Origin": link})
    assert (login.headers["Location"], login.headers["Set-Cookie"]) == (f"{link}/home", "a=b")
    assert fetch(link, headers={"Origin": "http://other.test"}).status_code == 403
    with pytest.raises(httpx.RemoteProtocolError):
        fetch(link, "/cut")
    refused(fetch(site.link(3001).url), 502, "port_unreachable", "nothing in the sandbox listens")


def test_a_server_learns_the_visitors_address_and_never_from_the_visitor(site):
    link = site.link(3000).url
    host = httpx.URL(link).netloc.decode()
    forged = {
        **dict.fromkeys(("X-Forwarded-Host", "X_Forwarded_Host"), "other.test"),
        "X-Forwarded-Proto": "https",
        "X-Forwarded-Port": "1",
        "Forwarded": "host=other.test",
    }
    for method in ("GET", "POST"):
        assert fetch(link, "/forwarded", method, forged).text == f"{host} http"
    with socket_to(link, origin=link, additional_headers=forged) as reloads:
        reloads.send("forwarded")
        assert reloads.recv(60) == f"{host} http"
    assert fetch(link, "/forwarded", "POST", {"Origin": link}).text == "localhost:3000 http"
    assert hostnames.parse(f"{host}@other.test", "localhost") is None


def test_behind_tls_a_server_is_told_so_and_its_redirects_lead_outside():
    rewriter = HeaderRewriter(b"https://80-sba.test", 80)
    assert (b"x-forwarded-proto", b"https") in rewriter.for_server("GET", [])
    answer = rewriter.for_client([(b"location", b"https://localhost:80/docs/")])
    assert (b"location", b"https://80-sba.test/docs/") in answer


def test_the_agent_answers_nobody_who_comes_through_a_port(site):
    with (
        site.forward(protocol.AGENT_PORT) as local,
        socket.create_connection(("127.0.0.1", local.port)) as visitor,
        suppress(ConnectionResetError),
    ):
        visitor.sendall(requests.for_call(calls.GetMetrics()))
        assert visitor.recv(1) == b""


def test_traffic_wakes_it_and_websockets_work_afterwards(site):
    link = site.link(3000).url
    site.suspend()
    with socket_to(link, origin=link) as reloads:
        assert reloads.subprotocol == "hmr"
        for message in ("text é", b"\0\xff"):
            reloads.send(message)
            assert reloads.recv(60) == message
        reloads.send("bye")
        with pytest.raises(ConnectionClosed, match=r"4001.*bye"):
            reloads.recv(60)
    site.suspend()
    assert fetch(link).status_code == 200


def test_a_link_works_in_another_sites_iframe(site, tmp_path):
    told = threading.Event()
    page = f"""<script>onmessage = event => fetch("/told/" + event.data)</script>
        <iframe src="{site.link(3000).url}"></iframe>"""

    class OtherSite(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/told/hello":
                told.set()
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(page.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = subprocess.Popen(
            [
                *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
                *(
                    "--disable-background-networking",
                    "--disable-component-update",
                    "--disable-sync",
                ),
                *("--no-proxy-server", "--remote-debugging-port=0", f"--user-data-dir={tmp_path}"),
                "--host-resolver-rules="
                "MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                *["--no-sandbox"] * (os.geteuid() == 0),
                f"http://127.0.0.1:{server.server_port}/",
            ],
            stderr=subprocess.DEVNULL,
        )
        try:
            assert told.wait(120)
        finally:
            browser.terminate()
            browser.wait()
            server.shutdown()


def test_plain_tcp_is_forwarded_with_its_half_close(site):
    data, errors = os.urandom(5_000_000), []
    with site.forward(4000) as local, socket.create_connection(("127.0.0.1", local.port)) as sender:
        sender.sendall(data)
        sender.shutdown(socket.SHUT_WR)
        assert sender.makefile("rb").read() == hashlib.md5(data).digest()
    with (
        site.forward(4001, on_error=errors.append) as local,
        socket.create_connection(("127.0.0.1", local.port)) as sender,
        pytest.raises(ConnectionResetError),
    ):
        sender.recv(1)
    assert "nothing in the sandbox listens on port 4001" in errors[0]


def test_visitors_leave_room_for_commands_and_give_their_places_back(site):
    link = site.link(3000).url
    with ExitStack() as held:
        for _ in range(MAX_TUNNELS):
            held.enter_context(socket_to(link, close_timeout=1))
        refused(fetch(link), 429, "too_many")
        assert site.run("true").ok

    @eventually
    def serves_again():
        assert fetch(link).status_code == 200
        assert site.run("ss -Htn state established sport = 3000").stdout == ""

    serves_again()
