import base64
import hashlib
import random

import httpx
import pytest

from sandlot_api.routes.commands import MAX_TEXT_BYTES
from tests.api_fixtures import WAIT, refused
from tests.stacks import eventually


def stdout_of(events):
    return b"".join(base64.b64decode(data["data"]) for name, _, data in events if name == "stdout")


def test_a_command_takes_its_options_and_the_sandboxs_variables(api):
    box = api.create(env={"KEPT": "a", "REPLACED": "b"})
    script = "echo $KEPT $REPLACED $PWD $(whoami) $(cat); echo oops >&2; exit 3"
    options = {"env": {"REPLACED": "c"}, "cwd": "/etc", "user": "root", "stdin": "in"}
    command = api.run(box, script, **options)
    assert (command["stdout"], command["stderr"]) == ("a c /etc root in\n", "oops\n")
    assert (command["outcome"], command["exit_code"]) == ("exited", 3)
    assert api.run(box, "sleep 60", timeout_s=0.2)["outcome"] == "timed_out"
    long = api.run(box, f"head -c {MAX_TEXT_BYTES} /dev/zero; echo end")
    assert long["truncated"] and long["stdout"].endswith("end\n")
    assert len(long["stdout"]) == MAX_TEXT_BYTES


def test_a_command_outlives_its_request_and_a_key_runs_it_once(api):
    box = api.create()
    path, key = f"/v1/sandboxes/{box}/commands", {"Idempotency-Key": "once"}
    body = {"shell": "echo ran >> runs; cat runs; sleep 300"}
    first = api.post(path, json=body, headers=key)
    again = api.post(path, json=body, headers=key, params={"wait": 0.2})
    command = f"{path}/{first.json()['id']}"
    assert (first.status_code, again.status_code) == (201, 201)
    assert again.json()["id"] == first.json()["id"]
    refused(api.post(path, json={"shell": "true"}, headers=key), 422, "idempotency_mismatch")

    @eventually
    def has_printed():
        assert api.get(command).json()["stdout"] == "ran\n"

    has_printed()
    assert api.post(f"{command}/signal", json={"signal": 15}).status_code == 204
    ended = api.get(command, params=WAIT).json()
    assert (ended["outcome"], ended["exit_code"]) == ("signaled", 143)


def test_abandoned_waits_free_the_guests_connections(api):
    box = api.create()
    path = f"/v1/sandboxes/{box}/commands"
    command_id = api.post(path, json={"shell": "sleep 300"}).json()["id"]
    for _ in range(20):
        with pytest.raises(httpx.ReadTimeout):
            api.get(f"{path}/{command_id}", params={"wait": 3600}, timeout=0.1)

    @eventually
    def released():
        assert int(api.output(box, "awk '$4 == \"01\"' /proc/net/tcp | wc -l")) < 10

    released()


def test_a_key_sends_a_signal_once(api):
    box = api.create()
    path = f"/v1/sandboxes/{box}/commands"
    script = "trap 'echo hit' USR1; trap exit USR2; echo ready; while :; do sleep 0.1; done"
    with api.events("POST", path, json={"shell": script}) as stream:
        signal, _ready = f"{path}/{next(stream)[2]['id']}/signal", next(stream)
        once = {"json": {"signal": 10}, "headers": {"Idempotency-Key": api.mark}}
        assert api.post(signal, **once).status_code == 204
        assert stdout_of([next(event for event in stream if event[0] == "stdout")]) == b"hit\n"
        assert api.post(signal, **once).status_code == 204
        api.post(signal, json={"signal": 12})
        assert stdout_of(stream) == b""


def test_a_stream_resumes_at_the_byte_and_waits_through_a_pause(api):
    box = api.create()
    path = f"/v1/sandboxes/{box}/commands"
    script = r"printf 'a\xff'; while [ ! -e go ]; do sleep 0.1; done; printf '\0b'"
    with api.events("POST", path, json={"shell": script}) as stream:
        command_id, first = next(stream)[2]["id"], next(stream)
    with api.events("GET", f"{path}/{command_id}/events", {"Last-Event-ID": first[1]}) as stream:
        api.do("pause", box)
        api.do("wake", box)
        api.run(box, "touch go")
        rest = list(stream)
    assert stdout_of([first, *rest]) == b"a\xff\0b"
    assert rest[-1] == ("exit", None, {"outcome": "exited", "exit_code": 0, "denied": []})


def test_files_round_trip_and_a_cut_upload_keeps_the_old_one(api):
    box = api.create()
    url, content = f"/v1/sandboxes/{box}/files?path=a/b", random.Random(1).randbytes(12 * 2**20)
    written = api.put(f"{url}&mode=600", content=content).json()
    assert written == {"path": "/home/user/a/b", "size_bytes": len(content)}
    assert api.output(box, "stat -c %a a/b; sha256sum < a/b").split()[:2] == [
        "600",
        hashlib.sha256(content).hexdigest(),
    ]

    def cut_short():
        yield content[: 2**20]
        raise ConnectionAbortedError

    with pytest.raises(Exception, match=r"^$"):
        api.put(url, content=cut_short())
    assert api.get(url).content == content
    denied = api.put(f"/v1/sandboxes/{box}/files?path=/etc/x", content=content)
    refused(denied, 403, "permission_denied")
    assert api.delete(url).status_code == 204
    refused(api.get(url), 404, "file_not_found")
