"""A command runs at most once for its key, and the history has its start and its end."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.api_fixtures import WAIT, refused
from tests.stacks import eventually
from tests.support import vmm_pids


def send(api, box, key, shell, params=WAIT, **body):
    path, headers = f"/v1/sandboxes/{box}/commands", {"Idempotency-Key": key}
    return api.post(path, json={"shell": shell, **body}, headers=headers, params=params)


def end_of(answer):
    command = answer.raise_for_status().json()
    return command["outcome"], command["exit_code"]


@eventually
def history_has(api, box, command_id, outcome):
    events = api.history(sandbox_id=box, type="command.*")
    own = [each for each in events if each["data"]["command_id"] == command_id]
    assert [(each["type"], each["data"].get("outcome")) for each in own] == [
        ("command.started", None),
        ("command.exited", outcome),
    ]


@eventually
def has_failed(api, box):
    assert api.info(box)["state"] == "failed"


def test_a_retry_after_the_vms_death_runs_nothing_again(api, stack):
    box = api.create()
    ended, cut = "echo ended >> runs; exit 3", "echo cut >> runs; sync; touch ready; sleep 600"
    history_has(api, box, send(api, box, "ended", ended).json()["id"], "exited")
    cut_id = send(api, box, "cut", cut, params={}).json()["id"]
    api.output(box, "until [ -e ready ]; do sleep 0.1; done")
    api.put(f"/v1/sandboxes/{box}/files?path=~/upload", content=b"kept").raise_for_status()
    os.kill(*vmm_pids(stack)[box], signal.SIGKILL)
    has_failed(api, box)
    assert end_of(send(api, box, "cut", cut)) == ("sandbox_lost", None)
    refused(send(api, box, "new", "true"), 409, "wrong_state")

    api.do("wake", box, memory=False)
    again = send(api, box, "ended", ended)
    assert end_of(again) == ("exited", 3) and again.json()["truncated"]
    assert end_of(send(api, box, "cut", cut)) == ("sandbox_lost", None)
    assert end_of(api.get(f"/v1/sandboxes/{box}/commands/{cut_id}")) == ("sandbox_lost", None)
    refused(send(api, box, "cut", "true"), 422, "idempotency_mismatch")
    assert end_of(send(api, box, "new", "true")) == ("exited", 0)
    assert api.output(box, "cat runs upload") == "ended\ncut\nkept"
    history_has(api, box, cut_id, "sandbox_lost")


def test_a_rollback_repeats_no_command_and_ends_only_those_that_it_loses(api):
    box = api.create()
    spared = send(api, box, "spared", "mkfifo go; read < go", params={}).json()["id"]
    snapshot_id = api.do("snapshots", box)["result"]["snapshot_id"]
    history_has(api, box, send(api, box, "ended", "touch again").json()["id"], "exited")
    silent = "touch again again2; exec sleep 600"
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(send, api, box, "silent", silent)
        api.output(box, "until [ -e again2 ]; do sleep 0.1; done")
        api.do("rollback", box, snapshot_id=snapshot_id)
        assert end_of(waiting.result()) == ("sandbox_lost", None)
    assert end_of(send(api, box, "silent", silent)) == ("sandbox_lost", None)
    assert end_of(send(api, box, "ended", "touch again")) == ("exited", 0)
    history_has(api, box, waiting.result().json()["id"], "sandbox_lost")
    api.output(box, "[ ! -e again ] && echo > go")
    history_has(api, box, spared, "exited")
    api.delete(f"/v1/snapshots/{snapshot_id}")


def test_a_refused_start_leaves_its_key_free_and_a_missing_program_has_a_history(api):
    box = api.create()
    refused(send(api, box, "key", "pwd", cwd="~/later"), 400, "invalid_request", "later")
    api.output(box, "mkdir later")
    assert send(api, box, "key", "pwd", cwd="~/later").json()["stdout"] == "/home/user/later\n"
    for params in ({}, WAIT):
        missing = send(api, box, f"missing {params}", None, params, argv=["nosuchprogram"])
        history_has(api, box, missing.json()["id"], "exited")
    running = send(api, box, "running", "sleep 600", params={}).json()["id"]
    api.do("delete", box)
    history_has(api, box, running, "sandbox_lost")


def test_late_output_and_homes_through_the_sdk_and_the_cli(own_box, cli, tmp_path):
    grader, server = "exec > >(tee log) 2>&1; echo PASS", "sleep 300 & echo hi"
    results = [own_box.run(each) for each in (grader, server)]
    assert [(each.stdout, each.output_open) for each in results] == [
        ("PASS\n", False),
        ("hi\n", True),
    ]
    assert cli.text("exec", own_box.id, "--", "bash", "-c", grader) == "PASS\n"
    done = cli("exec", own_box.id, "--", "bash", "-c", server)
    assert (done.returncode, done.stdout) == (0, b"hi\n") and b"background" in done.stderr

    (tmp_path / "t").write_text("text")
    cli.text("cp", "t", f"{own_box.id}:~/copied")
    cli.text("cp", "t", f"{own_box.id}:~")
    assert own_box.run("cat copied t; rm log; [ ! -e '~' ]", check=True).stdout == "texttext"
    cli.text("cp", f"{own_box.id}:~", ".")
    assert (tmp_path / "user/copied").read_text() == "text"
    (tmp_path / "link").hardlink_to(tmp_path / "t")
    own_box.files.write("~/t", "new")
    own_box.files.download("~/t", tmp_path / "t")
    assert (tmp_path / "link").read_text() == "new"


def test_the_history_is_whole_when_the_worker_dies_before_it_has_told(api, stack):
    box = api.create()
    command_id = api.run(box, "exit 3")["id"]
    stack.kill("worker")
    history_has(api, box, command_id, "exited")


def test_a_command_that_may_have_started_is_not_sent_to_the_next_vm(api, stack):
    box = api.create()
    api.run(box, "true")  # Leaves a connection open, on which the next start goes out at once.
    (vmm,) = vmm_pids(stack)[box]
    os.kill(vmm, signal.SIGSTOP)
    with pytest.raises(httpx.ReadTimeout):
        path, key = f"/v1/sandboxes/{box}/commands", {"Idempotency-Key": "doubt"}
        api.post(path, json={"shell": "touch ran"}, headers=key, timeout=5)
    os.kill(vmm, signal.SIGKILL)
    has_failed(api, box)
    api.do("wake", box, memory=False)
    again = send(api, box, "doubt", "touch ran")
    assert end_of(again) == ("sandbox_lost", None)
    api.output(box, "[ ! -e ran ]")
    history_has(api, box, again.json()["id"], "sandbox_lost")


@pytest.mark.parametrize(
    "body", [{"argv": ["true"] * 65537}, {"shell": ":", "cwd": "x" * 4096}, {"user": "x" * 256}]
)
def test_a_command_beyond_a_limit_is_refused(api, box, body):
    answer = api.post(f"/v1/sandboxes/{box.id}/commands", json=body)
    refused(answer, 400, "invalid_request", "length <=")
