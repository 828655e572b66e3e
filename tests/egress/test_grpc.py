"""A real gRPC client and server. The client is on the host, in a sandbox's network namespace."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from sandlot_worker.microvm.host.namespaces import inside
from tests.api_fixtures import Api
from tests.egress.conftest import Box
from tests.egress.internet import SHARED, behind_the_gateway
from tests.stacks import eventually
from tests.support import vmm_pids

TLS_PORT, PLAIN_PORT, SILENT_PORT = 50051, 50052, 50053
POLICY = {
    "allow": [
        *(f"allowed.test:{port}" for port in (TLS_PORT, PLAIN_PORT, SILENT_PORT)),
        "http1.wild.test",
    ],
    "inject": [{"host": "allowed.test", "secret": "grpc", "header": "X-Key"}],
}
CALLS = {
    "call()": "b'hi'",
    "call('Fail')": "NOT_FOUND: no such thing",
    "large()": "True",
    "upload()": "b'10000000'",
    "download()": "10000000",
    "chat()": "[b'ahi', b'bhi', b'chi']",
    "many()": "True",
    "cancel()": "b'True'",
    "beside_an_unread_stream()": "(10000000, 39800000)",
}


@contextmanager
def running(namespace, *arguments):
    argv = [sys.executable, "-P", Path(__file__).with_name("grpc_peers.py"), *map(str, arguments)]
    with inside("net", namespace):
        peer = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with peer:
        yield peer
        peer.kill()


@pytest.fixture(scope="module")
def box(stack, with_probe):
    with Api(stack) as api:
        api.put("/v1/secrets/grpc", json={"value": "injected"}).raise_for_status()
        yield Box(api, api.create(snapshot_id=with_probe, network=POLICY))


@pytest.fixture(scope="module")
def ask(stack, box, internet):
    """Calls a method of a channel. Calls with the same arguments share the channel."""
    pem, roots = internet.folder / "grpc.pem", internet.folder / "gateway.pem"
    pem.write_bytes(internet.chain_and_key("allowed.test"))
    roots.write_text(box.sh("cat /usr/local/share/ca-certificates/sandlot.crt"))
    with (
        behind_the_gateway(*vmm_pids(stack)[box.id]) as namespace,
        running(internet.namespace, "serve", pem, TLS_PORT, PLAIN_PORT) as server,
        running(namespace, "ask") as client,
    ):
        assert server.stdout.readline() == "ready\n"

        def ask(call, port=TLS_PORT, name="allowed.test", authority=None):
            arguments = (SHARED, port, name, None if port == PLAIN_PORT else str(roots), authority)
            print(f"channel{arguments}.{call}", file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        yield ask


@pytest.mark.parametrize("call", CALLS)
def test_calls_work(ask, call):
    assert ask(call) == CALLS[call]


def test_a_secret_is_added_over_tls_alone(ask):
    assert ask("trailers()") == "{'seen-key': 'injected'}"
    assert ask("trailers()", PLAIN_PORT) == "{'seen-key': 'mine'}"


@pytest.mark.parametrize(
    "channel",
    [
        {"name": "forbidden.test"},
        {"name": "forbidden.test", "port": PLAIN_PORT},
        {"authority": "forbidden.test"},
    ],
    ids=str,
)
def test_a_denial_explains_itself(ask, box, channel):
    place = f"forbidden.test:{channel.get('port', TLS_PORT)}"
    assert ask("call()", **channel) == (
        f"PERMISSION_DENIED: Sandlot denied {place}: no allow entry matches;"
        f" to let it through, allow {place}"
    )

    @eventually
    def is_in_history():
        assert place in {each["allow"] for each in box.events("egress.denied")}

    is_in_history()


def test_a_server_that_cannot_serve_grpc_is_unavailable_with_the_cause(ask):
    assert ask("call()", SILENT_PORT).startswith(
        f"UNAVAILABLE: Sandlot could not reach allowed.test:{SILENT_PORT}: cannot connect"
    )
    assert ask("call()", 443, "http1.wild.test").startswith(
        "UNAVAILABLE: Sandlot could not reach http1.wild.test:443: it does not speak HTTP/2"
    )


def test_a_client_that_is_slower_than_the_servers_greeting_is_served(box, ask):
    call = "stream('allowed.test', '/Test/None', ('content-type', 'application/grpc'),"
    call += " ('te', 'trailers'), method='POST')"
    assert "grpc-status" in box.probe(
        f"h2('allowed.test', None, {call}, port={PLAIN_PORT}, late=1)"
    )
