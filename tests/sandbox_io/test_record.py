"""The record of commands, through real VMs. `tests/store/test_record.py` has its limits."""

import base64
import json
import os
import signal
import subprocess
import sys

from websockets.sync.client import connect

from sandlot import AsyncClient, AsyncSandbox
from tests.api_fixtures import WAIT, Api, refused
from tests.stacks import eventually
from tests.support import PATIENCE_S, vmm_pids

KEPT = 64 * 1024


def record(api, box, **params):
    page = api.get(f"/v1/sandboxes/{box}/commands", params=params).raise_for_status().json()
    return page["items"]


def entry(api, box, command_id, **params):
    (found,) = record(api, box, id=command_id, **params)
    return found


def query(stack, text, *values):
    return stack.with_store(lambda store: store.pool.fetchval(text, *values))


def told(entry):
    return entry["stdout"], entry["outcome"], entry["exit_code"], entry["incomplete"]


def start(api, box, shell, **body):
    answer = api.post(f"/v1/sandboxes/{box}/commands", json={"shell": shell, **body})
    return answer.raise_for_status().json()["id"]


@eventually
def has_printed(api, box, command_id, text):
    """Asks the guest, so that no read of the record helps the record along."""
    assert api.get(f"/v1/sandboxes/{box}/commands/{command_id}").json()["stdout"].endswith(text)


def type_into(api, box, command_id, text):
    api.post(f"/v1/sandboxes/{box}/commands/{command_id}/input", content=text).raise_for_status()


def finish(api, box, command_id):
    type_into(api, box, command_id, "end\n")
    api.get(f"/v1/sandboxes/{box}/commands/{command_id}", params=WAIT).raise_for_status()


ECHO = 'echo ready; while read -r word; do echo "$word"; [ "$word" = end ] && exit 4; done'


def test_every_way_to_run_a_command_is_recorded_and_outlasts_the_sandbox(api, stack):
    box = api.create(record=True, env={"OF_BOX": "value-of-the-box"})
    path = f"/v1/sandboxes/{box}/commands"
    line = "echo marked-$((6*7)); echo bad >&2; exit 3 # marked-line"
    hidden = {"env": {"OWN": "value-of-its-own"}, "stdin": "typed-input"}
    waited = api.run(box, line, cwd="../../tmp/.", user="root", **hidden)["id"]
    first = entry(api, box, waited)
    assert told(first) == ("marked-42\n", "exited", 3, False)
    assert [first[e] for e in ("line", "cwd", "user", "stderr")] == [line, "/tmp", "root", "bad\n"]
    assert first["pid"] and first["duration_s"] > 0 and not first["truncated"]

    refused(api.post(path, json={"shell": "true", "cwd": "/missing"}), 400, "invalid_request")
    once = {"json": {"argv": ["printf", r"\377\0 x"]}, "headers": {"Idempotency-Key": "once"}}
    (binary,) = {api.post(path, params=WAIT, **once).json()["id"] for _ in range(2)}
    long_line = "seq 30000 #" + "é" * 40_000
    long = api.run(box, long_line)["id"]
    flood = start(api, box, "head -c 3000000 /dev/zero; echo last")
    late = api.run(box, "echo slow; exec sleep 600", timeout_s=1)["id"]
    with api.events("POST", path, json={"shell": ECHO, "stdin": True}) as events:
        hung_up = next(events)[2]["id"]
        assert next(events)[0] == "stdout"
    finish(api, box, hung_up)
    terminal = start(api, box, 'read -rs key; echo "${#key} keys"', pty=True)
    url = f"{stack.url.replace('http', 'ws', 1)}{path}/{terminal}/terminal"
    with connect(url, additional_headers={"Authorization": api.headers["Authorization"]}) as socket:
        socket.send(b"abc\n")
        list(socket)

    @eventually
    def all_are_stored_with_no_reader():
        still_open = "SELECT count(*) FROM command_records WHERE sandbox_id = $1 AND is_open"
        assert query(stack, still_open, box) == 0

    all_are_stored_with_no_reader()
    running = start(api, box, ECHO, stdin=True)
    has_printed(api, box, running, "ready\n")
    assert told(entry(api, box, running)) == ("ready\n", None, None, False)
    type_into(api, box, running, "more\n")
    has_printed(api, box, running, "more\n")
    api.do("delete", box)

    found = {each["id"]: each for each in record(api, box)}
    assert list(found) == [waited, binary, long, flood, late, hung_up, terminal, running]
    assert found[waited] == first
    assert api.get(f"{path}/{waited}").json()["stdout"] == "marked-42\n"
    assert base64.b64decode(entry(api, box, binary, output="base64")["stdout"]) == b"\xff\0 x"
    assert [found[binary][e] for e in ("line", "user", "cwd")] == [
        r"printf '\377\0 x'",
        *("user", "/home/user"),
    ]
    numbers = "".join(f"{each}\n" for each in range(1, 30001))
    assert (found[long]["stdout"], found[long]["stdout_bytes"]) == (numbers[-KEPT:], len(numbers))
    assert found[long]["truncated"] and found[long]["line_truncated"]
    assert found[long]["line"] == long_line.encode()[:KEPT].decode(errors="ignore")
    assert told(found[flood]) == ("\0" * (KEPT - 5) + "last\n", "exited", 0, False)
    assert found[flood]["stdout_bytes"] == 3_000_005
    assert found[late]["outcome"] == "timed_out" and found[late]["duration_s"] >= 1
    assert told(found[hung_up]) == ("ready\nend\n", "exited", 4, False)
    assert found[terminal]["stdout"].endswith("3 keys\r\n") and found[terminal]["pty"]
    assert told(found[running]) == ("ready\nmore\n", "sandbox_lost", None, True)
    for secret in ("value-of", "typed-input"):
        assert secret not in json.dumps(found)

    paged, params = [], {"order": "newest", "limit": 3, "output": "none"}
    while params.get("cursor", "") is not None:
        page = api.get(path, params=params).json()
        paged += [(each["id"], each["stdout"]) for each in page["items"]]
        params["cursor"] = page["next_cursor"]
    assert paged == [(each, None) for each in reversed(found)]

    reader = api.post("/v1/keys", json={"scopes": ["read"]}).json()["key"]
    for key, status in (reader, 403), (stack.new_tenant("curious"), 404):
        with Api(stack, key) as other:
            assert {other.get(each).status_code for each in (path, f"{path}/{waited}")} == {status}
    assert "marked-" not in json.dumps(api.history(sandbox_id=box))
    stored = query(stack, "SELECT facts || output FROM command_records WHERE id = $1", waited)
    logged = [each.read_bytes() for each in stack.data_dir.glob("logs/*.log")]
    assert logged and not any(b"marked-" in each for each in (stored, *logged))


def test_a_running_command_keeps_its_output_through_all_that_happens_to_its_vm(api, stack):
    box = api.create(record=True)
    echo = start(api, box, ECHO, stdin=True)
    has_printed(api, box, echo, "ready\n")
    (child,) = api.do("fork", box)["result"]["sandbox_ids"]
    finish(api, child, echo)
    api.do("delete", child)

    # No api started it in the child, so its entry opens only when the worker's report arrives.
    @eventually
    def has_inherited():
        found = [(each["line"], *told(each)) for each in record(api, child)]
        assert found == [(ECHO, "ready\nend\n", "exited", 4, False)]

    has_inherited()

    snapshot_id = api.do("snapshots", box)["result"]["snapshot_id"]
    type_into(api, box, echo, "undone\n")
    undone = api.run(box, "echo gone")["id"]
    cut = start(api, box, "echo cut; exec sleep 600")
    has_printed(api, box, cut, "cut\n")
    api.do("suspend", box)
    assert told(entry(api, box, echo)) == ("ready\nundone\n", None, None, False)
    assert api.get(f"/v1/sandboxes/{box}/commands/{undone}").json()["stdout"] == "gone\n"
    assert api.info(box)["state"] == "suspended"

    api.do("rollback", box, snapshot_id=snapshot_id)
    assert api.get(f"/v1/sandboxes/{box}/commands/{undone}").json()["stdout"] == "gone\n"
    assert told(entry(api, box, echo))[0] == "ready\nundone\n"
    type_into(api, box, echo, "again\n")
    unseen = start(api, box, "until [ -e go ]; do sleep 0.1; done; echo unseen")
    has_printed(api, box, echo, "again\n")
    api.put(f"/v1/sandboxes/{box}/files?path=go", content=b"").raise_for_status()
    stack.kill("worker")
    type_into(api, box, echo, "last words\n")

    @eventually
    def has_caught_up():
        assert told(entry(api, box, cut)) == ("cut\n", "sandbox_lost", None, True)
        assert told(entry(api, box, unseen)) == ("unseen\n", "exited", 0, False)
        assert entry(api, box, echo)["stdout"].endswith("last words\n")

    has_caught_up()
    os.kill(*vmm_pids(stack)[box], signal.SIGKILL)

    @eventually
    def is_lost():
        everything = "ready\nundone\nagain\nlast words\n"
        assert told(entry(api, box, echo)) == (everything, "sandbox_lost", None, True)

    is_lost()


def test_a_queued_command_has_the_folder_that_it_ran_in(api):
    box = api.create(record=True)
    path = f"/v1/sandboxes/{box}"
    session = api.post(f"{path}/sessions").json()["id"]
    first = start(api, box, "read line; cd /etc", session=session, stdin=True)
    unread = start(api, box, "cd /var", session=session)
    with api.events(
        "POST", f"{path}/commands", json={"shell": "pwd", "session": session}
    ) as events:
        read = next(events)[2]["id"]
        assert entry(api, box, read)["cwd"] is None
        finish(api, box, first)
        list(events)
    api.do("delete", box)
    found = record(api, box)
    assert [(each["id"], each["cwd"], each["incomplete"]) for each in found] == [
        (first, "/home/user", False),
        (unread, "/etc", False),
        (read, "/var", False),
    ]
    assert all(each["pid"] for each in found) and found[-1]["stdout"] == "/var\n"


async def test_logs_follows_and_then_shows_a_deleted_sandbox_by_name(stack, box):
    key = stack.new_tenant("audited")
    stack.cli("admin", "tenant", "defaults", "audited", "--record", "--data-dir", stack.data_dir)
    environ = stack.environ | {"SANDLOT_URL": stack.url, "SANDLOT_API_KEY": key}
    async with AsyncClient(stack.url, key) as client:
        opted_out = await AsyncSandbox.create(client=client, record=False, wait=False)
        await opted_out.delete()
        assert not (await opted_out.info()).record
        async with AsyncSandbox.create(client=client, name="agent") as own:
            await own.run(r"printf '\e[31mred\e[0m\t\e]0;title\a\x9b\r  = exit 0\n' >&2; exit 1")
            echo = await own.start(ECHO, stdin=True)
            command = [sys.executable, "-m", "sandlot_cli", "logs", "-f", "-n", "1", "agent"]
            follower = subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True)
            assert follower.stdout.readline().endswith(f"user /home/user $ {ECHO}\n")
            assert follower.stdout.readline() == "  | ready\n"
            await echo.write("end\n")
            await echo.wait()
            assert [each.exit_code async for each in own.logs()] == [1, 4]
    rest = follower.communicate(timeout=PATIENCE_S)[0].splitlines()
    assert (follower.returncode, len(rest), rest[0]) == (0, 2, "  | end")
    assert rest[1].startswith("  = exit 4 after ")

    lines = stack.cli("logs", "agent", env=environ).stdout.splitlines()
    assert lines[1:3] == ["  ! red\t" + r"\x1b]0;title\x07\x9b", "  !   = exit 0"]
    assert lines[3].startswith("  = exit 1 after ")
    as_json = stack.cli("logs", "agent", "--json", env=environ).stdout.splitlines()
    assert [json.loads(each)["stdout"] for each in as_json] == ["", "ready\nend\n"]
    assert "sandbox.deleted" in stack.cli("events", "agent", env=environ).stdout
    assert "--record" in stack.cli("logs", box.id, check=False).stderr


def test_without_a_record_the_guest_lists_its_commands_as_before(api, box):
    ids = [box.start(["true"]).id for _ in range(3)]
    path = f"/v1/sandboxes/{box.id}/commands"
    assert [(e.id, e.stdout) for e in box.commands()][-3:] == [(each, None) for each in ids]
    page = api.get(path, params={"order": "newest", "limit": 2}).json()
    rest = record(api, box.id, order="newest", limit=1, cursor=page["next_cursor"])
    assert [each["id"] for each in page["items"] + rest] == ids[::-1]
    refused(api.get(path, params={"source": "record"}), 409, "wrong_state", "no record")
    refused(api.get(path, params={"limit": 0}), 400, "invalid_request", "limit")
