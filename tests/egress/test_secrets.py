import base64
import subprocess
import uuid

import pytest

from tests.api_fixtures import Api, refused
from tests.chaos.hosts import frozen
from tests.egress.internet import OTHER, SHARED

S = repr(SHARED)
RULE = {"host": "allowed.test", "secret": "key", "header": "X-Key"}


@pytest.fixture
def store(api):
    def store_new():
        value = uuid.uuid4().hex
        api.put("/v1/secrets/key", json={"value": f"{value}\n"}).raise_for_status()
        return value

    return store_new


def headers_seen(internet, box, attempt):
    internet.seen.clear()
    assert "200 OK" in box.probe(attempt)
    return internet.saw("request")[-1][1]


@pytest.mark.parametrize("policy", [{"allow": ["*.test"]}, {"mode": "public"}], ids=str)
def test_a_secret_goes_to_its_host_over_https_and_nowhere_else(new_box, internet, store, policy):
    value = store()
    basic = {"host": "db.test", "secret": "key", "basic_user": "me"}
    box = new_box(**policy, inject=[RULE, basic])
    own = "get('allowed.test', more='x-key: mine\\r\\n')"
    assert headers_seen(internet, box, f"https({S}, 'allowed.test', {own})") == {
        "Host": "allowed.test",
        "X-Key": value,
    }
    login = base64.b64encode(f"me:{value}".encode()).decode()
    assert (
        headers_seen(internet, box, f"https({S}, 'db.test')")["Authorization"] == f"Basic {login}"
    )
    assert f'"at": "{SHARED}"' in box.probe(f"https({OTHER!r}, 'allowed.test')")
    box.probe(f"h2({S}, 'allowed.test', stream('allowed.test', '/', ('x-key', 'mine')))")
    assert internet.saw("stream")[0][4:] == [(b"x-key", value.encode())]

    internet.seen.clear()
    assert "200 OK" in box.probe(f"https({S}, 'other.test')")
    assert "200 OK" in box.probe(f"talk({S}, 80, get('allowed.test'))")
    assert "403" in box.probe(f"https({S}, 'allowed.test', get('other.test'))")
    assert "403" in box.probe(f"https({S}, 'allowed.test', get('allowed.test', method='TRACE'))")
    box.probe(f"https({S}, 'other.test', get('allowed.test'))")
    assert "denied" in box.probe(f"h2({S}, 'allowed.test', stream('other.test'))")
    assert "TRACE" in box.probe(f"h2({S}, 'allowed.test', stream('allowed.test', method='TRACE'))")
    assert '"site"' in box.probe(f"h2({S}, None, stream('allowed.test'))")
    assert value not in str(internet.seen)


def test_rotating_and_deleting_hold_at_once_on_an_open_connection(api, new_box, internet, store):
    store()
    box = new_box(allow=["allowed.test"], inject=[RULE | {"prefix": "Bearer "}])
    request = "get('allowed.test', method='HEAD', last=False)"
    box.probe(f"hold(1, {S}, 443, {request}, 'allowed.test')")
    again = f"held[1].send({request}.encode()) and held[1].recv(4096)"
    for _ in range(3):
        value = store()
        assert headers_seen(internet, box, again)["X-Key"] == f"Bearer {value}"
    assert api.delete("/v1/secrets/key").status_code == 204
    internet.seen.clear()
    assert "403" in box.probe(again) and not internet.seen


def test_the_last_value_serves_while_the_scheduler_is_away(new_box, internet, store, stack):
    value = store()
    box = new_box(allow=["allowed.test"], inject=[RULE])
    attempt = f"https({S}, 'allowed.test')"
    headers_seen(internet, box, attempt)
    with frozen([stack.pid("scheduler")]):
        assert headers_seen(internet, box, attempt)["X-Key"] == value


def test_a_secret_is_in_no_guest_snapshot_event_or_log(api, new_box, internet, store, stack):
    value, planted = store(), uuid.uuid4().hex
    box = new_box(allow=["allowed.test"], inject=[RULE])
    assert headers_seen(internet, box, f"https({S}, 'allowed.test')")["X-Key"] == value
    box.sh(f"echo {planted} > /dev/shm/planted")
    api.do("suspend", box.id)

    def files_with(text):
        # Of the volume, the layers: the guest's whole memory, as it is.
        places = [*stack.data_dir.glob("worker/volume/shelf/ly*/memory")]
        places += [stack.data_dir / name for name in ("logs", "postgres", "nats", "worker/records")]
        # With -z, grep skips the files' holes.
        argv = ["grep", "-rlzF", text, *(each.resolve(strict=True) for each in places)]
        found = subprocess.run(argv, capture_output=True, text=True, env={"LC_ALL": "C"})
        # The stack may remove a file meanwhile.
        vanished = {"No such file" in each for each in found.stderr.splitlines()} == {True}
        assert found.returncode < 2 or vanished, found.stderr
        return found.stdout

    assert "memory" in files_with(planted)
    assert files_with(value) == ""
    assert value not in str(api.history()) + api.get("/v1/secrets").text


def test_secrets_are_a_tenants_own(api, stack, store):
    store()
    with Api(stack, stack.new_tenant("stranger")) as stranger:
        assert stranger.get("/v1/secrets").json()["items"] == []
        refused(stranger.delete("/v1/secrets/key"), 404, "not_found")
        network = {"mode": "public", "inject": [RULE]}
        refused(
            stranger.begin_create(network=network),
            400,
            "invalid_request",
            "inject[0].secret: there is no secret",
        )
    assert "key" in [each["name"] for each in api.get("/v1/secrets").json()["items"]]
    for value in ("", "two\r\nX-Lines: 1"):
        refused(api.put("/v1/secrets/key", json={"value": value}), 400, "invalid_request", "value")
    refused(api.put("/v1/secrets/-", json={"value": "a"}), 400, "invalid_request", "name")
