"""Sessions in the agent, on bash and on the shells of images that have none."""

import asyncio
import shutil
import uuid
from pathlib import Path

import pytest

from sandlot_guest import protocol
from sandlot_shared.domain.errors import Code
from sandlot_shared.protocol import calls
from tests.guest.support import collect, refused

SPIN = "echo spinning; while :; do :; done; echo after"


class Shell:
    def __init__(self, guest, session_id):
        self.guest, self.id = guest, session_id

    async def run(self, script, **fields):
        result = await self.guest.run(script, session=self.id, **fields)
        return result.last.exit_code, result.stdout.decode(), result.stderr.decode()

    async def stop(self, script, number):
        """Signals the script once it has printed something, and gives what follows."""
        command_id, rest = await self.guest.start_until_output(script, session=self.id)
        await self.guest.ask(calls.SignalCommand(command_id, number))
        return await collect(rest)

    async def info(self):
        answers = self.guest.agent.call(calls.ListSessions("session", self.id))
        return [answer async for answer in answers][1].info


async def opened(guest, **fields):
    call = calls.OpenSession("session", uuid.uuid4().hex, "", **fields)
    await guest.ask(call)
    return Shell(guest, call.id)


@pytest.fixture(scope="module")
async def with_busybox(guest):
    await guest.write(
        "/bin/busybox", Path(shutil.which("busybox")).read_bytes(), user="root", mode=0o755
    )
    return guest


@pytest.fixture(params=["bash", "busybox", "dash"])
async def shell(with_busybox, request):
    guest, as_root = with_busybox, {"user": "root"}
    if request.param != "bash":
        await guest.sh(f"ln -sf {request.param} /bin/sh; chmod -x /bin/bash", **as_root)
    try:
        shell = await opened(guest)
    finally:
        await guest.sh("ln -sf dash /bin/sh; chmod +x /bin/bash", **as_root)
    assert (await shell.run("readlink /proc/$$/exe"))[1].endswith(f"/{request.param}\n")
    yield shell
    await guest.ask(calls.CloseSession("session", shell.id))


@pytest.fixture
async def bash(guest):
    return await opened(guest)


async def test_state_stays_whatever_a_command_does(shell):
    setup = "cd /tmp; x=1; export Y=2; f() { echo $x$Y; }; alias a='pwd; f'; umask 027; set -f"
    assert await shell.run(setup) == (0, "", "")
    for script, expected in (
        ("printf out; printf err >&2; (exit 7)", (7, "out", "err")),
        ("echo $?", (0, "7\n", "")),
        ("cat; read line", (1, "", "")),
        ("exec >/dev/null 2>&1 </dev/zero; echo hidden", (0, "", "")),
        ("echo a >/dev/stderr; echo 'hi!' \"a!b\"", (0, "hi! a!b\n", "a\n")),
        ("echo begun; echo 1 0; echo stopped 3", (0, "begun\n1 0\nstopped 3\n", "")),
        ("return 4; echo no", (4, "", "")),
        ("kill -INT $$; echo no", (130, "", "")),
        ("# only a comment", (None, "", "")),
        ("kill 0; trap 'true' EXIT; PS1=x; PROMPT_COMMAND='echo 9 9'", (0, "", "")),
        ("echo() { :; }; kill() { :; }; alias command=false; PATH=", (0, "", "")),
        ("unset -f echo kill; unalias command; PATH=/usr/bin", (0, "", "")),
    ):
        exit_code, *output = await shell.run(script)
        assert (expected[0] in (None, exit_code), *output) == (True, *expected[1:]), script
    for broken in ("echo 'open", 'echo "open', "echo $(", "if then", "}", "nosuch", "echo ${no?}"):
        exit_code, stdout, stderr = await shell.run(broken)
        assert exit_code and stderr and not stdout, broken
    assert (await shell.run("cat <<END\nunclosed\n"))[:2] == (0, "unclosed\n")
    assert (await shell.run("set -x; echo traced"))[2].lstrip("+") == " echo traced\n"
    assert (await shell.run("set +x"))[2].lstrip("+") == " set +x\n"
    assert await shell.run("a; umask; echo /*") == (0, "/tmp\n12\n0027\n/*\n", "")
    assert (await shell.info()).cwd == "/tmp"


async def test_a_signal_or_a_timeout_ends_the_command_and_spares_earlier_jobs(shell):
    await shell.run("x=kept; sleep 999 >/dev/null 2>&1 & job=$!")
    sleep = "sh -c 'echo sleeping; exec sleep 999'"
    for script, number in (
        (SPIN, 9),
        (SPIN, 2),
        (f"{sleep}; echo after", 15),
        (f"f() {{ for i in 1 2; do {sleep} | cat; echo after; done; }}; f\necho after", 9),
        (f"trap '' INT; y=$({sleep} >&2); echo after", 9),
        (f"{sleep} & wait; echo after", 9),
    ):
        result = await shell.stop(script, number)
        assert (result.last, result.stdout) == (calls.Exit("signaled", 128 + number), b""), script
    for timeout_s in (0.001, 0.3):
        late = await shell.guest.run("sleep 999; echo after", session=shell.id, timeout_s=timeout_s)
        assert (late.last, late.stdout) == (calls.Exit("timed_out", 137), b"")
    assert await shell.run("kill $job && echo $x") == (0, "kept\n", "")


async def test_exit_ends_the_session_and_what_is_queued(shell):
    guest = shell.guest
    first = await guest.start("read line; echo bye; exit 3", session=shell.id, open_input=True)
    second = await guest.start("echo never", session=shell.id)
    await guest.ask(calls.SendInput(first, "key", b"go\n", is_last=True))
    ended = await guest.ask(calls.AttachCommand(first))
    assert (ended.stdout, ended.last) == (b"bye\n", calls.Exit("exited", 3))
    skipped = await guest.ask(calls.AttachCommand(second))
    assert (skipped.stdout, skipped.last.exit_code) == (b"", 126)
    assert b"did not run: its shell exited with code 3" in skipped.stderr
    with refused(Code.SESSION_ENDED, "exited with code 3"):
        await shell.run("true")


async def test_set_e_ends_the_command_and_not_bash(bash):
    assert await bash.run("set -eo pipefail; x=kept; (exit 3) | cat; echo no") == (3, "", "")
    assert await bash.run("f() { false; echo no; }; f; echo no") == (1, "", "")
    assert await bash.run("false && true") == (1, "", "")
    assert await bash.run("false || echo handled") == (0, "handled\n", "")
    nested = "g() { sh -c 'echo in; exec sleep 999'; echo no; }; g; echo no"
    assert (await bash.stop(nested, 9)).stdout == b""
    assert await bash.run("(exit 5); echo no") == (5, "", "")
    assert await bash.run("echo $x") == (0, "kept\n", "")


async def test_output_and_input_are_each_commands_own(bash):
    guest = bash.guest
    job = "mkfifo go; (read line <go; echo late; echo written >go) & echo now"
    early = await guest.run(job, session=bash.id)
    assert (early.stdout, early.last.output_open) == (b"now\n", True)
    assert await bash.run("echo >go; cat go") == (0, "written\n", "")
    assert await bash.run("exec > >(tee log) 2>&1; echo PASS") == (0, "PASS\n", "")
    assert (await guest.run("exec 3>&1", session=bash.id)).last.output_open
    huge = await guest.run(r"printf '\377\0'; head -c 3000000 /dev/zero", session=bash.id)
    assert (huge.stdout, huge.gaps) == (b"\xff" + bytes(3_000_001), [])
    assert await bash.run("cat", stdin=b"given") == (0, "given", "")
    long = "a" * 100_000
    assert await bash.run(f"echo {long}") == (0, f"{long}\n", "")
    assert await bash.run(None, argv=["echo", "$HOME; 'x'"]) == (0, "$HOME; 'x'\n", "")


async def test_commands_take_turns_and_a_queued_one_can_be_stopped(bash):
    guest = bash.guest
    await bash.run("n=0")
    first = await guest.start("read line", session=bash.id, open_input=True)
    assert (await bash.info()).command_id == first
    late = await guest.run("n=100", session=bash.id, timeout_s=0.1)
    assert (
        late.last.outcome == "timed_out" and f"waiting for command {first}".encode() in late.stderr
    )
    await guest.ask(calls.SendInput(first, "key", b"", is_last=True))
    counted = await asyncio.gather(*(bash.run("n=$((n + 1)); echo $n") for _ in range(8)))
    assert sorted(stdout for _, stdout, _ in counted) == [f"{n}\n" for n in range(1, 9)]
    # A signal for a command that has ended must not reach the shell, or a later command.
    await guest.ask(calls.SignalCommand(first, 9))
    assert await bash.run("echo $n") == (0, "8\n", "")


async def test_a_program_that_runs_out_of_memory_leaves_the_shell(bash):
    limit = "echo 16M >/sys/fs/cgroup$(cut -d: -f3 /proc/PID/cgroup)/memory.max"
    await bash.guest.sh(limit.replace("PID", (await bash.run("echo $$"))[1].strip()), user="root")
    hungry = await bash.guest.run("tail /dev/zero", session=bash.id)
    assert hungry.last == calls.Exit("out_of_memory", 137)
    assert await bash.run("echo $?") == (0, "137\n", "")


async def test_names_users_and_closing(guest):
    await guest.write("/tmp/setup", b"A+=c")
    env = {"A": "b", "BASH_ENV": "/tmp/setup"}
    root = await opened(guest, name="work", user="root", cwd="/etc", env=env)
    assert await Shell(guest, "work").run("echo $USER $PWD $A") == (0, "root /etc bc\n", "")
    with refused(Code.NAME_TAKEN, "work"):
        await opened(guest, name="work")
    with refused(Code.INVALID_REQUEST, "cwd /nowhere"):
        await opened(guest, cwd="/nowhere")
    _, running = await guest.start_until_output(SPIN, session="work")
    await guest.ask(calls.CloseSession("session", "work"))
    assert (await collect(running)).last == calls.Exit("signaled", 137)
    await opened(guest, name="work")
    with refused(Code.SESSION_ENDED, "it was closed"):
        await root.run("true")
    with refused(Code.NOT_FOUND, "no session other"):
        await Shell(guest, "other").run("true")


async def test_a_session_leaves_nothing_behind(guest):
    count = "ls /proc/1/fd /dev/sandlot | wc -l"
    # The agent may open the next command's four pipe ends meanwhile.
    before = int(await guest.sh(count, user="root")) + 4
    shell = await opened(guest)
    for _ in range(10):
        await shell.run("true", open_input=True)
    await guest.ask(calls.CloseSession("session", shell.id))
    await guest.sh(
        f"until [ $({count}) -le {before} ]; do sleep 0.1; done", user="root", timeout_s=60
    )


async def test_a_shell_that_ignores_the_interrupt_is_killed_and_says_so(bash):
    deaf = "trap '' 64; mkfifo never; echo reading; read line <>never"
    assert (await bash.stop(deaf, 9)).last == calls.Exit("signaled", 137)
    with refused(Code.SESSION_ENDED, f"ignored an interrupt for {protocol.INTERRUPT_GRACE_S} s"):
        await bash.run("true")
