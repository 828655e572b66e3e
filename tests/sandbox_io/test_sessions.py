"""Sessions through the API, the SDK and the command line. `tests/guest` has the shells' cases."""

import asyncio

import pytest

import sandlot
from tests.api_fixtures import WAIT, refused


def test_a_session_outlives_a_suspend_and_goes_its_own_way_in_a_fork(client):
    with sandlot.Sandbox.create(client=client, env={"OF_SANDBOX": "s"}) as box:
        before = box.snapshot()
        shell = box.session("work", env={"OF_SESSION": "t"})
        shell.run("cd /tmp; x=parent; f() { echo $PWD $x $OF_SANDBOX$OF_SESSION; }", check=True)
        waiting = shell.start("read line; echo $line", stdin=True)
        box.suspend()
        waiting.write("woken\n")
        assert waiting.wait().stdout == "woken\n"
        (child,) = box.fork()
        with child, child.get_session(shell.id) as theirs:
            assert theirs.run("f; x=child; cd /; f").stdout == "/tmp parent st\n/ child st\n"
        assert shell.run("f").stdout == "/tmp parent st\n"

        box.rollback(before)
        box.session("work")
        with pytest.raises(sandlot.NotFoundError, match="rollback"):
            shell.run("f")


def test_a_retry_runs_once_and_bad_requests_are_refused(api, box):
    path, key = f"/v1/sandboxes/{box.id}", {"Idempotency-Key": api.mark}
    made = [api.post(f"{path}/sessions", headers=key).json() for _ in range(2)]
    assert made[0]["id"] == made[1]["id"]
    refused(
        api.post(f"{path}/sessions", headers=key, json={"cwd": "/"}), 422, "idempotency_mismatch"
    )
    session = made[0]["id"]
    body = {"shell": "n=$((n + 1)); echo $n", "session": session}
    runs = [api.post(f"{path}/commands", json=body, headers=key, params=WAIT).json() for _ in "ab"]
    assert runs[0] == runs[1] and api.output(box.id, "echo $n", session=session) == "1"
    refused(api.post(f"{path}/commands", json=body | {"cwd": "/"}), 400, "invalid_request", "cwd")
    refused(api.post(f"{path}/commands", json=body | {"session": "nosuch"}), 404, "not_found")
    assert api.run(box.id, "exit 3", session=session)["exit_code"] == 3
    refused(api.post(f"{path}/commands", json=body), 409, "session_ended", "code 3")
    assert "code 3" in api.get(f"{path}/sessions/{session}").json()["ended"]


async def test_canceling_a_run_keeps_the_session(stack, box):
    async with sandlot.AsyncClient(stack.url, stack.api_key) as client:
        sandbox, has_begun = sandlot.AsyncSandbox(box.id, client), asyncio.Event()
        async with sandbox.session() as shell:
            script = "x=kept; echo begun; sleep 999; x=lost"
            run = asyncio.create_task(shell.run(script, on_stdout=lambda _: has_begun.set()))
            await has_begun.wait()
            run.cancel()
            await asyncio.wait([run])
            assert (await shell.run("echo $x")).stdout == "kept\n"
        with pytest.raises(sandlot.ConflictError, match="it was closed"):
            await shell.run("true")


def test_the_command_line(cli, box):
    session = cli.text("session", "create", box.id, "cli", "-w", "/usr").strip()
    assert cli.text("exec", "-s", "cli", box.id, "cd", "lib") == ""
    assert cli.text("exec", "--session", session, box.id, "-c", "pwd") == "/usr/lib\n"
    assert "/usr/lib" in cli.text("session", "ls", box.id)
    cli.text("session", "rm", box.id, "cli")
    assert "has ended" in cli.error("exec", "-s", "cli", box.id, "pwd", code=125)


def test_without_the_interpreter_a_cell_says_what_to_do(api, box):
    with pytest.raises(sandlot.InvalidRequestError, match="use the template `science`"):
        box.run_code("1")
    answer = api.post(f"/v1/sandboxes/{box.id}/cells", json={"code": "1"}, params=WAIT)
    refused(answer, 422, "unsatisfiable", "pip install ipython")
