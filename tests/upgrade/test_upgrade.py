"""The released code stores things in a data folder, and the present code takes it over."""

import json
import sys
import tempfile
import threading
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandlot import Sandbox, SandlotError
from sandlot_cli.stack.down.shutdown import stop_processes
from sandlot_cli.stack.state.runtime import Runtime
from scripts.past_commits import RELEASED, python_at
from tests.api_fixtures import WAIT, Api, _document
from tests.egress.internet import no_route_out
from tests.stacks import Stack, eventually
from tests.stored.reading import losses

pytestmark = pytest.mark.soak_only

# The count is in the shell's memory alone, so only the very same process can go on with it.
COUNTER = """mkfifo /tmp/ask /tmp/answer
n=0; while read _ < /tmp/ask; do n=$((n + 1)); echo $n > /tmp/answer; done"""
COUNT = "until [ -p /tmp/answer ]; do sleep 0.1; done; echo > /tmp/ask; cat /tmp/answer"
WRITE_FILES = "head -c 3000000 /dev/urandom > noise; sha256sum noise > sum; echo early > note"
# Without the page cache, the file comes from the disk.
CHECK_FILES = "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches > /dev/null; sha256sum -c sum"
RECEIVER_ADDRESS = "127.0.0.2"
ENDLESS_BUILD = {"dockerfile": "FROM base\nRUN echo begun; sleep 3000\n"}
BUILD_KEY = {"Idempotency-Key": "the build that is under way"}


@pytest.fixture(scope="module")
def released_command():
    with python_at(RELEASED) as python:
        yield [python, "-P", "-m", "sandlot_cli"]


@contextmanager
def webhook_receiver():
    """It answers with `status`, and keeps the id of each event that it accepts."""
    state = SimpleNamespace(status=200, ids=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (status := state.status) == 200:
                state.ids.append(event["id"])
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((RECEIVER_ADDRESS, 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        state.url = f"http://{RECEIVER_ADDRESS}:{server.server_port}"
        try:
            yield state
        finally:
            server.shutdown()


def get(api, path, **params):
    return api.get(f"/v1/{path}", params=params).raise_for_status().json()


def build(api, name, **body):
    return api.finish(api.post(f"/v1/templates/{name}/builds", json=body))


def store_a_sandbox(stack):
    """Returns the id of its counter's command."""

    def sandlot(*arguments):
        return stack.cli(*arguments).stdout

    sandlot("create", "--name", "sleeper", "--env", "GREETING=hello")
    sandlot("exec", "sleeper", "--", "sh", "-c", WRITE_FILES)
    counter_id = sandlot("exec", "--detach", "sleeper", "--", "sh", "-c", COUNTER).strip()
    assert sandlot("exec", "sleeper", "--", "sh", "-c", COUNT) == "1\n"
    sandlot("snapshot", "sleeper", "--name", "early")
    assert sandlot("exec", "sleeper", "--", "sh", "-c", f"echo late > note; {COUNT}") == "2\n"
    sandlot("suspend", "sleeper")
    return counter_id


def store_templates(stack, api):
    """`latest` goes to three versions in turn, and then back to the first. The third is deleted."""
    (context := stack.folder / "context").mkdir()
    (context / "copied").write_text("copied\n")
    (context / "Dockerfile").write_text("FROM base\nCOPY copied /\nENV BUILT=yes\n")
    stack.cli(
        "template", "build", "tools", context, "--start", COUNTER, "--ready", "ls /tmp/answer"
    )
    first = get(api, "templates/tools")["versions"][0]["id"]
    second, third = (
        build(api, "tools", sandbox_id="sleeper", tags=["latest", "stable"])["result"]["version"]
        for _ in range(2)
    )
    change = {"tag": "latest", "pool_size": 1}
    api.patch(f"/v1/templates/tools:{first}", json=change).raise_for_status()
    api.delete(f"/v1/templates/tools:{third}").raise_for_status()
    assert build(api, "broken", dockerfile="FROM base\nRUN exit 3\n")["state"] == "failed"
    return first, second


def begin_an_endless_build(api):
    operation = api.post("/v1/templates/tools/builds", json=ENDLESS_BUILD, headers=BUILD_KEY).json()

    @eventually
    def has_begun():
        log = api.history(sandbox_id=operation["sandbox_id"], type="build.output")
        assert "begun" in "".join(each["data"]["text"] for each in log).splitlines()

    has_begun()
    return operation


def read_all(api):
    return {
        "history": api.history(),
        "operations": get(api, "operations", limit=1000)["items"],
        "snapshots": get(api, "snapshots")["items"],
        "templates": get(api, "templates")["items"],
    }


def now():
    return datetime.now(UTC).isoformat()


@pytest.fixture(scope="module", params=["live", "down"])
def upgraded(request, released_command):
    """The present code's stack, and what each tenant read just before and just after.

    `sandlot down` lets builds finish and suspends every sandbox. A live upgrade stops only the
    services, as in a fleet, so it finds a sandbox and a build running.
    """
    stack = Stack(command=released_command, webhook_private_cidrs=RECEIVER_ADDRESS)
    with no_route_out(), webhook_receiver() as receiver, stack:
        stack.up()
        assert Path(f"/proc/{stack.pid('worker')}/cmdline").read_text().startswith(stack.command[0])
        stack.cli("admin", "tenant", "create", "other")
        keys = stack.api_key, stack.cli("admin", "key", "create", "other").stdout.strip()
        api, other = (Api(stack, key) for key in keys)
        found = SimpleNamespace(stack=stack, receiver=receiver, api=api, other=other)
        period = {"since": now()}

        api.put("/v1/webhooks/audit", json={"url": receiver.url}).raise_for_status()
        found.counter_id = store_a_sandbox(stack)
        found.cursor = get(api, "events/cursor")["cursor"]
        receiver.status = 410  # This disables the webhook, which keeps its place.
        found.versions = store_templates(stack, api)
        its_own = build(other, "tools", dockerfile="FROM base\nENV BUILT=other\n")
        assert its_own["state"] == "succeeded"
        period["until"] = now()
        found.runner_id = api.create(name="runner")
        api.output(found.runner_id, "echo kept > /dev/shm/note")
        api.do("snapshots", found.runner_id)
        found.under_way = begin_an_endless_build(api) if request.param == "live" else None

        found.before = [read_all(each) for each in (api, other)]
        found.usage = [get(each, "usage", **period) for each in (api, other)]
        found.after_cursor = api.history(cursor=found.cursor)
        found.webhook = get(api, "webhooks/audit")
        if found.under_way:
            stop_processes(Runtime(stack.data_dir))
        else:
            stack.down()
        stack.command = [sys.executable, "-m", "sandlot_cli"]
        _document.cache_clear()  # The new api has the same address.
        stack.up()
        found.after = [read_all(each) for each in (api, other)]
        with closing(api), closing(other):
            yield found


def output(box, script):
    return box.run(script, check=True, timeout_s=120).stdout


def use(box, count):
    """`count` is what its counter must say next."""
    assert output(box, COUNT) == f"{count}\n"
    box.files.write("new/file", "written")
    assert output(box, "cat new/file") == box.files.read_text("new/file") == "written"
    with tempfile.TemporaryDirectory() as folder:
        box.files.download_folder("new", folder)
        box.files.upload_folder(folder, "copy")
    assert [each.name for each in box.files.list("copy")] == ["file"]
    (child,) = box.fork()
    with child:
        assert output(child, f"{COUNT}; cat copy/file") == f"{count + 1}\nwritten"
    box.suspend()
    box.wake()
    assert output(box, f"{COUNT}; cat copy/file") == f"{count + 1}\nwritten"


def test_the_history_reads_the_same(upgraded):
    for before, after in zip(upgraded.before, upgraded.after, strict=True):
        old, new = before["history"], after["history"][: len(before["history"])]
        assert [each["data"] for each in new] == [each["data"] for each in old]
        # A build's log has gained the id of its operation.
        known = [{key: value for key, value in each.items() if value} for each in old]
        assert losses(known, new) == []


def test_a_saved_cursor_goes_on_where_it_was(upgraded):
    expected = [each["id"] for each in upgraded.after_cursor]
    found = [each["id"] for each in upgraded.api.history(cursor=upgraded.cursor)]
    assert expected and found[: len(expected)] == expected


def test_a_webhook_goes_on_from_its_place(upgraded):
    api, receiver = upgraded.api, upgraded.receiver
    assert get(api, "webhooks/audit").items() >= upgraded.webhook.items()
    expected = [each["id"] for each in upgraded.after[0]["history"]]
    assert 0 < len(receiver.ids) < len(expected)
    receiver.status = 200
    api.put("/v1/webhooks/audit", json={"url": receiver.url}).raise_for_status()

    @eventually
    def has_caught_up():
        assert receiver.ids[: len(expected)] == expected

    has_caught_up()


def test_snapshots_and_templates_read_the_same(upgraded):
    for before, after in zip(upgraded.before, upgraded.after, strict=True):
        assert before["templates"] and losses(before["templates"], after["templates"]) == []
        assert losses(before["snapshots"], after["snapshots"]) == []


def test_usage_comes_to_the_same(upgraded):
    tenants = (upgraded.api, upgraded.other), upgraded.usage, upgraded.before
    for api, old, before in zip(*tenants, strict=True):
        new = get(api, "usage", since=old["since"], until=old["until"])
        # A build counted until its VM was deleted, and now counts until it has ended.
        less_s = seconds_spent_deleting_builders(before["history"], old["until"])
        expected = {
            "vcpu_seconds": old["vcpu_seconds"] - less_s,
            "memory_gib_seconds": old["memory_gib_seconds"] - less_s / 2,
            "storage_gib_seconds": old["storage_gib_seconds"],
        }
        assert {key: new[key] for key in expected} == pytest.approx(expected, abs=0.002)
        # A sample of the period can reach the log after the period's end.
        assert new["cpu_seconds"] >= old["cpu_seconds"] > 0


def seconds_spent_deleting_builders(history, until):
    """Only a builder is deleted in these histories. One that failed held no worker by then."""
    captured_at, total_s = {}, 0
    for event in history:
        at = min(map(datetime.fromisoformat, (event["time"], until)))
        if event["type"] == "snapshot.created":
            captured_at[event["subject"]] = at
        elif event["type"] == "sandbox.deleted":
            total_s += (at - captured_at.get(event["subject"], at)).total_seconds()
    return total_s


def test_builds_keep_their_ids_outcomes_and_logs(upgraded):
    api = upgraded.api
    old = [each for each in upgraded.before[0]["operations"] if each["kind"] == "build"]
    new = get(api, "operations", kind="build")["items"]
    assert [each["id"] for each in new] == [each["id"] for each in old]
    for was, now_is in zip(old[-4:], new[-4:], strict=True):
        assert now_is == was | {"sandbox_id": None, "target_id": now_is["target_id"]}
        log = [
            each["data"]
            for each in upgraded.before[0]["history"]
            if (each["type"], each["subject"]) == ("build.output", was["sandbox_id"])
        ]
        assert [e["data"] for e in api.history(operation_id=was["id"], type="build.output")] == log
    assert [each["state"] for each in new[-4:]] == ["failed"] + ["succeeded"] * 3
    assert new[-1]["target_id"] == get(api, "templates/tools")["id"]


def test_a_sandbox_that_ran_keeps_its_memory_and_takes_orders(upgraded):
    api, runner_id = upgraded.api, upgraded.runner_id
    assert api.info(runner_id)["state"] == ("running" if upgraded.under_way else "suspended")
    for verb in ("wake", "pause", "wake", "snapshots"):
        api.do(verb, runner_id)
    assert api.output(runner_id, "cat /dev/shm/note") == "kept"


@pytest.mark.parametrize("upgraded", ["live"], indirect=True)
def test_the_build_that_was_under_way_has_failed(upgraded):
    path = "/v1/templates/tools/builds"
    again = upgraded.api.post(path, json=ENDLESS_BUILD, headers=BUILD_KEY, params=WAIT).json()
    assert (again["id"], again["state"]) == (upgraded.under_way["id"], "failed")
    assert "run it again" in again["error"]["message"]
    assert upgraded.api.get(f"/v1/sandboxes/{upgraded.under_way['sandbox_id']}").status_code == 404

    @eventually
    def the_worker_has_let_go():
        records = upgraded.stack.data_dir / "worker" / "records"
        assert not (records / f"{upgraded.under_way['sandbox_id']}.json").exists()

    the_worker_has_let_go()


def test_a_suspended_sandbox_wakes_and_its_snapshot_starts(upgraded):
    with upgraded.stack.client() as client:
        sleeper = Sandbox.get("sleeper", client=client)
        assert sleeper.info().state == "suspended"
        sleeper.wake()
        assert [e.id for e in sleeper.commands() if not e.outcome] == [upgraded.counter_id]
        seen = output(sleeper, f"{CHECK_FILES}; cat note; echo $GREETING")
        assert seen == "noise: OK\nlate\nhello\n"
        use(sleeper, count=3)
        with pytest.raises(SandlotError, match="without its memory"):
            sleeper.session()
        sleeper.rollback("early")
        assert output(sleeper, f"{COUNT}; cat note") == "2\nearly\n"
        sleeper.delete()

        with Sandbox.create(snapshot_id="early", client=client) as box:
            assert output(box, f"{CHECK_FILES}; cat note") == "noise: OK\nearly\n"
            use(box, count=2)
        with Sandbox.create(snapshot_id="early", memory=False, client=client) as box:
            assert output(box, f"{CHECK_FILES}; cat note") == "noise: OK\nearly\n"
            assert box.session().run("cat note").stdout == "early\n"
        with Sandbox.create(client=client) as box:
            assert output(box, "echo new") == "new\n"


def test_templates_start_fall_back_and_take_new_versions(upgraded):
    api, (first, second) = upgraded.api, upgraded.versions
    with upgraded.stack.client() as client:
        with Sandbox.create("tools", client=client) as box:
            assert box.source in ("warm_pool", "base_snapshot")
            assert output(box, "cat /copied; echo $BUILT") == "copied\nyes\n"
            use(box, count=1)
        with Sandbox.create("tools:stable", client=client) as box:
            assert output(box, f"{COUNT}; cat note") == "3\nlate\n"
    assert upgraded.other.output(upgraded.other.create(template="tools"), "echo $BUILT") == "other"

    api.delete(f"/v1/templates/tools:{first}").raise_for_status()
    added = build(api, "tools", image="base", tags=["new"])["result"]["version"]
    tags = {each["id"]: each["tags"] for each in get(api, "templates/tools")["versions"]}
    assert tags == {added: ["new"], second: ["latest", "stable"]}
