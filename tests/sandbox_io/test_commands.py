import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from sandlot import Client, ConflictError, InvalidRequestError, Sandbox, TerminalSize
from tests.chaos.hosts import frozen
from tests.stacks import eventually
from tests.support import count, vmm_pids

MIB = 2**20


def read_until(pieces, text):
    seen = ""
    while text not in seen:
        seen += next(pieces).text
    return seen


def test_input_is_exact_and_waits_for_a_command_that_does_not_read(box, folder):
    data = os.urandom(3 * MIB)
    command = box.start("until [ -e go ]; do sleep 0.1; done; sha256sum", stdin=True, cwd=folder)
    with ThreadPoolExecutor() as threads:
        writing = threads.submit(command.write, data)
        time.sleep(1)
        assert not writing.done()
        box.files.write(f"{folder}/go", "")
        writing.result()
    command.close_input()
    assert command.wait().stdout.startswith(hashlib.sha256(data).hexdigest())
    with pytest.raises(ConflictError, match="closed"):
        command.write("late")


def test_input_with_one_key_is_taken_once(box, api):
    command = box.start("cat", stdin=True)
    path = f"/v1/sandboxes/{box.id}/commands/{command.id}/input"
    for key, data in (("a", b"1"), ("a", b"1"), ("b", b"2")):
        assert api.post(path, content=data, headers={"Idempotency-Key": key}).status_code == 204
    command.close_input()
    assert command.wait().stdout == "12"
    with pytest.raises(ConflictError, match="without an open input"):
        box.start("true").write("x")
    with pytest.raises(InvalidRequestError, match="no terminal"):
        command.resize(TerminalSize())


def test_a_command_is_found_and_read_on_after_a_suspend_a_fork_and_restarts(own_box, stack):
    command = own_box.start(["cat"], stdin=True)
    command.write("one\n")
    own_box.suspend()
    command.write("two\n")
    (child,) = own_box.fork()
    with child:
        stack.kill("worker")
        for box in (own_box, child):
            (info,) = box.commands()
            assert (info.id, info.argv, info.user, info.outcome) == (
                command.id,
                ["cat"],
                "user",
                None,
            )
            assert box.run(f"cat /proc/{info.pid}/comm").stdout == "cat\n"
            box.command(info.id).write(box.id)
            box.command(info.id).close_input()
            assert box.command(info.id).stream(stdout_offset=4).result().stdout == f"two\n{box.id}"
            assert box.commands()[0].exit_code == 0


def test_history_has_each_start_and_exit_once_and_no_argument(own_box):
    own_box.run(["/bin/echo", "hidden"]), own_box.run("TOKEN=hidden true")
    read_twice = own_box.start("exit 3")
    read_twice.wait(), read_twice.wait()
    unread = own_box.start("sleep 2; exit 4")
    own_box.suspend()
    own_box.wake()

    @eventually
    def history():
        started, exited = (
            [each.data for each in own_box.events(type=f"command.{kind}")]
            for kind in ("started", "exited")
        )
        assert [each["program"] for each in started] == ["echo", "shell", "exit", "sleep"]
        assert [each["exit_code"] for each in exited] == [0, 0, 3, 4]
        assert exited[-1]["command_id"] == unread.id

    history()
    assert "hidden" not in str(list(own_box.events()))


@pytest.mark.parametrize("script", ["exit 5", "sleep 2; exit 5"])
def test_history_has_a_command_whose_caller_left_before_its_start(own_box, stack, api, script):
    (vmm,) = vmm_pids(stack)[own_box.id]
    with frozen([vmm]):
        with pytest.raises(httpx.ReadTimeout):
            path = f"/v1/sandboxes/{own_box.id}/commands?wait=60"
            api.post(path, json={"shell": script}, timeout=2)
        time.sleep(1)

    @eventually
    def history():
        events = list(own_box.events(type="command.*"))
        assert [each.data.get("exit_code") for each in events] == [None, 5]

    history()


def test_a_terminal_has_a_size_job_control_and_a_login_shell(box):
    shell = box.start(pty=TerminalSize(100, 30))
    pieces = iter(shell.stream())
    shell.write("stty size; echo $0 $TERM\n")
    assert "30 100" in read_until(pieces, "-bash xterm-256color")
    shell.resize(TerminalSize(50, 10))
    # The program that prints is the one that waits: a shell can lose a Ctrl-C as it starts another.
    shell.write("stty size; echo at-$((1+1)) > /tmp/at; tail -f /tmp/at\n")
    assert "10 50" in read_until(pieces, "at-2")
    shell.write("\x03")
    shell.write("echo status=$?; seq 5000; exit 7\n")
    rest = "".join(piece.text for piece in pieces)
    assert "status=130" in rest and "4999\r\n5000\r\n" in rest
    assert shell.info().exit_code == 7


def test_a_terminal_works_over_websocket(box, stack):
    def opened(command_id, key=stack.api_key):
        url = f"ws{stack.url[4:]}/v1/sandboxes/{box.id}/commands/{command_id}/terminal"
        return connect(url, additional_headers={"Authorization": f"Bearer {key}"}, proxy=None)

    command = box.start("read line; stty size; echo got $line; exit 5", pty=True)
    with opened(command.id, key="wrong") as socket:
        assert json.loads(socket.recv())["code"] == "unauthorized"
        with pytest.raises(ConnectionClosed, match="4401"):
            socket.recv()
    with opened(command.id) as socket:
        socket.send(json.dumps({"columns": 33, "rows": 11}))
        socket.send("é\n".encode())
        first, *output, last = list(socket)
    assert "11 33\r\ngot é\r\n" in b"".join(output).decode()
    assert json.loads(first) == {"type": "attached"}
    assert json.loads(last) == {"type": "exit", "outcome": "exited", "exit_code": 5}


def test_the_end_of_input_ends_an_unfinished_line_on_a_terminal(box):
    command = box.start(["wc", "-c"], pty=True)
    command.write("abc")
    command.close_input()
    assert command.wait().stdout == "abc3\r\n"


def test_metrics_follow_the_guest_and_leave_it_idle(client):
    with Sandbox.create(client=client) as box:
        before = box.metrics()
        box.run("head -c 60M /dev/zero | tee /dev/shm/held > held; sync")
        busy = box.start("while :; do :; done")
        after = box.metrics()
        busy.kill()
        assert after.memory_used_bytes - before.memory_used_bytes > 40 * MIB
        assert after.disk_used_bytes - before.disk_used_bytes >= 60 * MIB
        assert after.cpu_percent > 50 and after.cpu_seconds > before.cpu_seconds
        assert 400 * MIB < after.memory_total_bytes <= 512 * MIB

        box.update(idle_timeout_s=1)
        with pytest.raises(ConflictError, match="suspended"):
            for _ in range(400):
                box.metrics()


@pytest.mark.soak
def test_large_output_reaches_a_slow_client_whole_in_flat_memory(box, stack):
    def memory_mib():
        statuses = (
            Path(f"/proc/{stack.pid(name)}/status").read_text() for name in ("api", "worker")
        )
        return [int(each.partition("VmRSS:")[2].split()[0]) / 1024 for each in statuses]

    size, digest, before = count(60, 500) * 10**6, hashlib.sha256(), memory_mib()
    for number, piece in enumerate(box.stream(f"head -c {size} /dev/zero")):
        digest.update(piece.data)
        if number % 200 == 0:
            time.sleep(0.5)
            assert all(now < then + 30 for now, then in zip(memory_mib(), before, strict=True))
    assert digest.digest() == hashlib.sha256(bytes(size)).digest()


@pytest.mark.soak
def test_a_connection_that_was_idle_still_serves(box, folder, stack):
    with Client(stack.url, stack.api_key, retry_s=0) as client:
        for pause_s in (count(6, 70), 0):
            Sandbox(box.id, client).run("echo ran >> log", cwd=folder)
            time.sleep(pause_s)
    assert box.files.read(f"{folder}/log") == b"ran\nran\n"
