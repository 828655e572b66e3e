"""A policy through a sandbox's life, and through the deaths of what enforces it."""

import os
import signal
import time
from ast import literal_eval
from pathlib import Path

from sandlot_worker.egress.gateway.listeners import MAX_CONNECTIONS
from sandlot_worker.egress.gateway.main import UID
from tests.chaos.hosts import frozen
from tests.egress.conftest import Box
from tests.egress.internet import OTHER, SHARED
from tests.snapshots.workspace import empty_layer_cache
from tests.stacks import eventually

S = repr(SHARED)


def reaches(box, name):
    return "200 OK" in box.probe(f"https({S}, {name!r})")


def check_only_allowed_is_reached(box, internet):
    internet.seen.clear()
    assert box.probe("dns('forbidden.test')").startswith("NXDOMAIN")
    assert "403" in box.probe(f"talk({S}, 80, get('forbidden.test'))")
    assert not reaches(box, "forbidden.test")
    assert internet.seen == []
    assert reaches(box, "allowed.test")


def gateway_pid(stack):
    worker = stack.pid("worker")
    children = Path(f"/proc/{worker}/task/{worker}/children").read_text().split()
    found = [pid for pid in children if b"gateway" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    assert len(found) == 1
    return int(found[0])


def test_the_policy_holds_across_pause_wake_and_fork(api, new_box, internet, stack):
    box = new_box(allow=["allowed.test", "db.test:5432"])
    check_only_allowed_is_reached(box, internet)
    box.probe(f"hold('old', {S}, 443, get('allowed.test', last=False), 'allowed.test')")
    api.do("pause", box.id)
    api.do("wake", box.id)
    assert box.probe("state_of('old')") == "open"

    api.do("suspend", box.id)
    empty_layer_cache(stack, "ly*")
    api.do("wake", box.id)
    check_only_allowed_is_reached(box, internet)
    box.probe("held['old'].send(b'G')")
    assert box.probe("state_of('old')") == "closed"
    # By an address that this gateway has never given out.
    assert box.probe(f"talk({S}, 5432, 'hi\\n', until='hi')") == "echo:hi"

    (child,) = api.do("fork", box.id)["result"]["sandbox_ids"]
    check_only_allowed_is_reached(Box(api, child), internet)
    (closed,) = api.do("fork", box.id, network={"mode": "none"})["result"]["sandbox_ids"]
    assert not reaches(Box(api, closed), "allowed.test")


def test_a_new_policy_closes_only_what_it_denies(new_box):
    box = new_box(mode="public")
    box.probe(f"hold('unseen', {S}, 443, get('allowed.test', '/events'), 'allowed.test')")
    box.set_network(allow=["allowed.test", "other.test", "db.test:5432", "db.test:2222"])
    assert box.probe("state_of('unseen')") == "closed"

    for name in ("allowed.test", "other.test"):
        box.probe(f"hold({name!r}, {S}, 443, get({name!r}, '/events'), {name!r})")
        box.probe(f"h2({S}, {name!r}, stream({name!r}, '/events'), key='h2 {name}')")
    for port in (5432, 2222):
        box.probe(f"hold({port}, 'db.test', {port}, 'hi\\n')")
    box.probe("hold('plain', 'other.test', 80, get('other.test', '/events'))")
    box.probe(f"h2({S}, None, stream('other.test', '/events'), key='plain h2')")
    box.set_network(allow=["*.test", "db.test:2222"], deny=[OTHER])
    states = box.probe("{key: state_of(key) for key in held if key != 'unseen'}")
    kept = {"allowed.test", "h2 allowed.test", 2222}
    cut = {"other.test", "h2 other.test", 5432, "plain", "plain h2"}
    assert literal_eval(states) == dict.fromkeys(kept, "open") | dict.fromkeys(cut, "closed")
    assert box.api.info(box.id)["network"]["deny"] == [OTHER]
    assert len(box.events("sandbox.network_changed")) == 2


def test_a_policy_set_while_it_sleeps_holds_when_it_wakes(api, new_box, internet):
    box = new_box(mode="public")
    for verb in ("pause", "suspend"):
        box.set_network(mode="public")
        api.do(verb, box.id)
        box.set_network(allow=["allowed.test"])
        assert api.info(box.id)["state"] == {"pause": "paused", "suspend": "suspended"}[verb]
        api.do("wake", box.id)
        check_only_allowed_is_reached(box, internet)


def test_nothing_passes_while_the_gateway_is_down(new_box, internet, stack):
    box = new_box(allow=["allowed.test"])
    box.probe(f"hold('old', {S}, 443, get('allowed.test', '/events'), 'allowed.test')")
    gateway, worker = gateway_pid(stack), stack.pid("worker")
    assert f"Uid:\t{UID}\t{UID}\t{UID}" in Path(f"/proc/{gateway}/status").read_text()
    attempts = (
        "time.sleep(2) or open('/run/during', 'w').write("
        f"https({S}, 'allowed.test') + state_of('old'))"
    )
    box.sh("cat > /run/ask", stdin=attempts, user="root")
    # Stopped, the worker starts no other gateway.
    with frozen([worker]):
        os.kill(gateway, signal.SIGKILL)
        internet.seen.clear()
        time.sleep(5)
        assert internet.seen == []
    assert box.sh("cat /run/tell > /dev/null; cat /run/during") == "ConnectionRefusedErrorclosed"
    eventually(check_only_allowed_is_reached_again)(box, internet)

    stack.kill("worker")
    eventually(check_only_allowed_is_reached_again)(box, internet)


def check_only_allowed_is_reached_again(box, internet):
    assert reaches(box, "allowed.test")
    check_only_allowed_is_reached(box, internet)


def test_a_list_is_the_operators_to_change(new_box, stack, api):
    stack.cli("admin", "hosts", "set", "code", "https://Allowed.test/")
    box = new_box(allow=["@code"])
    assert reaches(box, "allowed.test") and not reaches(box, "other.test")
    assert api.get("/v1/host-lists").json()["items"] == [
        {"name": "code", "entries": ["allowed.test"]}
    ]

    @eventually
    def reaches_only(*names):
        assert tuple(name for name in ("allowed.test", "other.test") if reaches(box, name)) == names

    stack.cli("admin", "hosts", "set", "code", "other.test")
    reaches_only("other.test")
    box.set_network(mode="public", deny=["@code"])
    reaches_only("allowed.test")
    stack.cli("admin", "hosts", "rm", "code")
    reaches_only()


def test_connections_queries_and_history_are_capped(new_box, internet):
    box, neighbour = new_box(mode="public"), new_box(allow=["allowed.test"])
    box.probe(f"[hold(n, {S}, 5432, 'hi') for n in range({MAX_CONNECTIONS})]")
    assert box.probe(f"talk({S}, 5432, 'hi', until='hi')") == "ConnectionResetError"
    assert reaches(neighbour, "allowed.test")
    box.probe("held.clear()")

    @eventually
    def has_room_again():
        assert reaches(box, "allowed.test")

    has_room_again()

    def flood(who):
        began_at = time.monotonic()
        who.probe(
            "(lambda s: [s.sendto(query(f'{n}.forbidden.test'), (GATEWAY, 53))"
            " for n in range(5000)])(socket.socket(type=socket.SOCK_DGRAM)) and time.sleep(1)"
        )
        return time.monotonic() - began_at

    internet.seen.clear()
    seconds = flood(box)
    assert 100 < len(internet.saw("dns")) <= 200 + 100 * seconds < 5000
    seconds = flood(neighbour)

    @eventually
    def drops_are_counted():
        assert sum(each["count"] for each in neighbour.events("activity.dropped")) > 0

    drops_are_counted()
    assert 100 < len(neighbour.events("egress.denied")) <= 200 + 20 * seconds
