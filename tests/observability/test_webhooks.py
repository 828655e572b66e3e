import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from sandlot import Sandbox
from sandlot_scheduler.delivery.webhooks import backoff
from tests.api_fixtures import refused
from tests.observability.conftest import OPENED
from tests.stacks import eventually


@pytest.fixture
def receiver(stack):
    """Answers with each of `statuses`, and then with 200. The path /slow never answers."""
    state, over = SimpleNamespace(requests=[], statuses=[], paths=set()), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            state.paths.add(self.path)
            if self.path == "/slow":
                over.wait()
                return
            state.requests.append((body, dict(self.headers)))
            self.send_response(state.statuses.pop(0) if state.statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer(("0.0.0.0", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        state.url = f"http://{OPENED}:{server.server_port}"
        yield state
        over.set()
        server.shutdown()


@eventually
def received(receiver, count, secret):
    assert len(receiver.requests) >= count
    return [Webhook(secret).verify(*each) for each in receiver.requests]


def test_events_come_signed_in_order_and_again_after_a_failure(client, cli, receiver):
    Sandbox.create(client=client).delete()
    client.webhooks.put("slow", f"{receiver.url}/slow")
    secret = cli.text("webhook", "set", "all", receiver.url, "--type", "sandbox.*").strip()
    receiver.statuses += [500, 307]
    box = Sandbox.create(client=client)
    got = [each["id"] for each in received(receiver, 5, secret)]
    expected = list(box.events(type="sandbox.*"))
    assert got == [expected[0].id] * 2 + [each.id for each in expected]
    assert receiver.paths == {"/", "/slow"}
    with pytest.raises(WebhookVerificationError):
        Webhook(secret).verify(receiver.requests[0][0] + b" ", receiver.requests[0][1])

    @eventually
    def logged():
        log = client.webhooks.deliveries("all")[::-1]
        assert [(e.attempt, e.status) for e in log] == [
            (1, 500),
            (2, 307),
            (3, 200),
            *[(1, 200)] * 2,
        ]

    logged()
    assert "the answer was 500" in cli.text("webhook", "log", "all")

    receiver.requests.clear()
    cli.text("webhook", "replay", "all", "--cursor", expected[0].cursor)
    assert [e["id"] for e in received(receiver, 2, secret)] == [e.id for e in expected[1:]]
    receiver.requests.clear()
    client.webhooks.replay("all")
    whole = [each.id for each in client.events(type="sandbox.*")]
    assert [each["id"] for each in received(receiver, len(whole), secret)] == whole
    assert cli.text("webhook", "rm", "all", "slow").split() == ["all", "slow"]


def test_one_that_was_disabled_goes_on_from_its_place_after_a_restart(stack, client, receiver):
    wanted = {"types": ["sandbox.created"], "metadata": {"team": "red"}}
    secret = client.webhooks.put("hook", receiver.url, **wanted).secret
    receiver.statuses.append(410)
    made = [Sandbox.create(client=client, metadata={"team": e}).id for e in ("red", "blue", "red")]

    @eventually
    def is_disabled():
        assert [(e.state, e.secret) for e in client.webhooks.list()] == [("disabled", None)]

    is_disabled()
    stack.kill("scheduler")
    assert client.webhooks.put("hook", receiver.url, **wanted).secret == secret
    assert [e["subject"] for e in received(receiver, 3, secret)] == [made[0], made[0], made[2]]


def test_a_destination_is_checked_again_for_each_delivery(stack, client, receiver):
    client.webhooks.put("moved", receiver.url)
    # As if its name now led elsewhere.
    closed = receiver.url.replace(OPENED, "localhost")
    change = "UPDATE webhooks SET url = $1 WHERE name = 'moved'"
    stack.with_store(lambda store: store.pool.execute(change, closed))
    Sandbox.create(client=client)

    @eventually
    def is_refused():
        assert any("loopback" in each.error for each in client.webhooks.deliveries("moved"))

    is_refused()
    assert not receiver.paths
    client.webhooks.delete("moved")


@pytest.mark.parametrize(
    ("fields", "mentions"),
    [
        ({"url": "http://127.0.0.1:1/"}, "SANDLOT_WEBHOOK_PRIVATE_CIDRS"),
        ({"url": "http://localhost/"}, "loopback"),
        ({"url": "http://2130706433/"}, "loopback"),
        ({"url": "http://[::1]/"}, "IPv4"),
        ({"url": "file:///etc/passwd"}, "http://"),
        ({"url": f"http://user:word@{OPENED}/"}, "no user"),
        ({"secret": "short"}, "whsec_"),
        ({"types": ["sandbox"]}, "family"),
    ],
)
def test_a_bad_webhook_is_refused(api, fields, mentions):
    answer = api.put("/v1/webhooks/bad", json={"url": f"http://{OPENED}/", **fields})
    refused(answer, 400, "invalid_request", mentions)


def test_retries_slow_down_and_end_after_about_three_days():
    waits = [each.total_seconds() for n in range(1, 1000) if (each := backoff(n))]
    assert waits[0] < 1.2 and waits[:12] == sorted(waits[:12]) and 2.5 < sum(waits) / 86400 < 3.5
