import asyncio
import signal

import pytest

from sandlot_guest.commands.input import MAX_WAITING_WRITERS
from sandlot_guest.commands.table import MAX_REMEMBERED, MAX_RUNNING
from sandlot_shared.domain.errors import Code
from sandlot_shared.protocol.calls import AttachCommand, Done, Exit, SendInput, SignalCommand
from sandlot_shared.protocol.wire import TerminalSize
from tests.guest.support import collect, command, refused


async def test_streams_and_exit_code_arrive_apart(guest):
    result = await guest.run("echo out >/dev/stdout; echo err >/dev/stderr; exit 3")
    assert (result.stdout, result.stderr, result.last) == (b"out\n", b"err\n", Exit("exited", 3))


async def test_a_command_that_stays_silent_is_said_to_have_started(guest):
    call = command(argv=["sleep", "600"])
    answers = guest.agent.call(call)
    assert await anext(answers) == Done()
    await guest.ask(SignalCommand(call.id, signal.SIGKILL))
    assert (await collect(answers)).last == Exit("signaled", 137)


async def test_output_is_each_commands_own_whoever_ran_before(guest):
    """The agent makes a command's pipes ahead of time, for the user of the one before."""

    async def check(user):
        result = await guest.run(f"echo {user} >/dev/stdout; echo err >/dev/stderr", user=user)
        assert (result.stdout, result.stderr) == (f"{user}\n".encode(), b"err\n")

    for user in ("root", "user", "4242", "user"):
        await check(user)
    with refused(Code.INVALID_REQUEST, "cwd"):
        await guest.run("true", cwd="/nowhere", user="daemon")
    await check("user")
    assert b"nope" in (await guest.run(argv=["nope"])).stderr
    await check("user")


async def test_a_background_child_does_not_write_into_the_next_commands_output(guest):
    await guest.sh("mkfifo go gone; (read < go; echo late; echo > gone) &")
    assert await guest.sh("echo > go; read < gone; rm go gone", timeout_s=60) == ""


async def test_commands_leave_no_pipe_or_terminal_open_in_the_agent(own_guest):
    count_pipes = "sleep 0.2; ls -l /proc/1/fd | grep -cE 'pipe:|/dev/pt'"
    before = await own_guest.sh(count_pipes, user="root")
    for _ in range(3):
        with refused(Code.INVALID_REQUEST, "cwd"):
            await own_guest.run("true", cwd="/nowhere")
        await own_guest.run(argv=["/etc/passwd"])
        await own_guest.run("true", terminal=TerminalSize())
        await own_guest.run("true")
    assert await own_guest.sh(count_pipes, user="root") == before


async def test_a_command_runs_as_user_in_its_home(guest):
    assert await guest.sh("echo $(id -un) $(id -G) $(pwd) $HOME") == (
        "user 1000 /home/user /home/user"
    )


async def test_a_command_inherits_nothing_of_the_agent(guest):
    status = await guest.sh(None, argv=["cat", "/proc/self/status"])
    fields = dict(line.split(":\t", 1) for line in status.splitlines())
    assert fields["Uid"].split() == fields["Gid"].split() == ["1000"] * 4
    assert int(fields["CapPrm"], 16) == int(fields["SigBlk"], 16) == 0
    assert int(fields["SigIgn"], 16) % 2**31 == 0  # The C library keeps two higher ones.
    assert await guest.sh("nice") == "0"
    assert "SCHED_OTHER\n" in await guest.sh("chrt -p $$")
    assert (await guest.sh("ls /proc/self/fd")).split() == ["0", "1", "2", "3"]
    assert "PYTHON" not in await guest.sh("env")


async def test_user_cwd_env_and_arguments_are_honoured(guest):
    script = 'echo "$(id -u)|$(pwd)|$A|$1|$2"'
    argv = ["sh", "-c", script, "sh", "", "b c"]
    output = await guest.sh(None, argv=argv, user="root", cwd="/etc", env={"A": "x=é"})
    assert output == "0|/etc|x=é||b c"


async def test_a_new_account_is_usable_with_its_groups(guest):
    await guest.sh("useradd --groups audio ada", user="root")
    assert await guest.sh("echo $(id -Gn) $(pwd)", user="ada") == "ada audio /"


async def test_stdin_arrives_whole_and_then_ends(guest):
    data = bytes(range(256)) * 4096
    assert (await guest.run(argv=["cat"], stdin=data)).stdout == data
    assert await guest.sh("wc -c") == "0"


@pytest.mark.parametrize(
    ("fields", "naming"),
    [
        ({"user": "nobody-here"}, "nobody-here"),
        ({"cwd": "/nowhere"}, "/nowhere"),
        ({"cwd": "/root"}, "Permission denied"),
        ({"cwd": "a\0b"}, "cwd"),
        ({"env": {"A=B": "c"}}, "env"),
        ({"argv": ["true"]}, "either"),
    ],
)
async def test_a_bad_start_is_refused(guest, fields, naming):
    with refused(Code.INVALID_REQUEST, naming):
        await guest.run("true", **fields)


async def test_a_script_beyond_the_kernels_limit_is_refused(guest):
    with refused(Code.TOO_LARGE):
        await guest.run("#" * 200_000)


@pytest.mark.parametrize(
    ("program", "exit_code"), [("nope", 127), ("/no/pe", 127), ("/etc/passwd", 126), ("/etc", 126)]
)
async def test_a_program_that_cannot_run_fails_as_in_a_shell(guest, program, exit_code):
    result = await guest.run(argv=[program])
    assert result.last == Exit("exited", exit_code)
    assert program.encode() in result.stderr


async def test_a_repeated_start_runs_once(guest):
    script = "echo ran >> once; cat once"
    results = await asyncio.gather(*(guest.run(script, id="once") for _ in range(5)))
    assert [result.stdout for result in results] == [b"ran\n"] * 5
    with refused(Code.IDEMPOTENCY_MISMATCH):
        await guest.run(script, id="once", fingerprint="other")
    assert await guest.sh("cat once") == "ran"


@pytest.mark.parametrize("call", [AttachCommand("unknown"), SignalCommand("unknown", 9)])
async def test_an_unknown_command_is_not_found(guest, call):
    with refused(Code.NOT_FOUND, "unknown"):
        await guest.ask(call)


@pytest.mark.parametrize("through", ["tee log", "sort", "cat | cat | tac"])
async def test_output_that_passes_through_a_child_is_whole(guest, through):
    for _ in range(3):
        result = await guest.run(f"exec > >({through}) 2>&1; echo PASS; exit 3")
        assert (result.stdout, result.last) == (b"PASS\n", Exit("exited", 3))


async def test_a_child_that_a_slow_reader_holds_back_is_waited_for(guest):
    answers = guest.agent.call(command("head -c 3M /dev/zero &"))
    await anext(answers)
    await asyncio.sleep(3)
    result = await collect(answers)
    assert (len(result.stdout), result.last) == (3 * 2**20, Exit("exited", 0))


@pytest.mark.parametrize(
    ("child", "is_open"),
    [("sleep 300", True), ("while :; do :; done", True), ("sleep 300 &> /dev/null", False)],
)
async def test_output_that_is_given_up_on_is_flagged(guest, child, is_open):
    call = command(f"{child} & echo hi")
    result = await guest.ask(call)
    await guest.ask(SignalCommand(call.id, signal.SIGKILL))
    assert (result.stdout, result.last) == (b"hi\n", Exit("exited", 0, output_open=is_open))


async def test_a_tilde_in_cwd_is_a_home(guest):
    assert await guest.sh("pwd", cwd="~") == "/home/user"
    assert await guest.sh("pwd", cwd="~/.") == "/home/user"
    assert await guest.sh("pwd", cwd="~user", user="root") == "/home/user"


async def test_writes_that_wait_for_a_command_to_read_are_limited(guest):
    deaf = await guest.start("sleep 300", open_input=True)
    sends = [SendInput(deaf, str(n), bytes(2**19)) for n in range(MAX_WAITING_WRITERS + 2)]
    tasks = [asyncio.create_task(guest.ask(each)) for each in sends]
    with refused(Code.TOO_MANY, "already wait"):
        await asyncio.gather(*tasks)
    await guest.ask(SignalCommand(deaf, signal.SIGKILL))
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_background_child_neither_holds_the_call_nor_dies(guest):
    # Each round writes more than a pipe holds.
    logger = "until [ -e go ]; do sleep 0.05; done; for i in 1 2 3; do seq 20000 || exit; done"
    assert await guest.sh(f"({logger}; touch logged; sleep 301) & echo hi", id="parent") == "hi"
    await guest.sh("touch go")
    await guest.until("[ -e logged ] && pgrep -fx 'sleep 301'")
    await guest.ask(SignalCommand("parent", signal.SIGKILL))
    await guest.until("! pgrep -fx 'sleep 301'")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_a_signal_reaches_the_whole_tree_and_no_other(guest, number):
    bystander = await guest.start("sleep 303")
    victim = await guest.start("(setsid sleep 302 &); sleep 302; true")
    await guest.until("[ $(pgrep -cfx 'sleep 302') = 2 ]")
    await guest.ask(SignalCommand(victim, number))
    assert (await guest.ask(AttachCommand(victim))).last == Exit("signaled", 128 + number)
    await guest.until("! pgrep -fx 'sleep 302'")
    await guest.ask(SignalCommand(bystander, signal.SIGHUP))
    assert (await guest.ask(AttachCommand(bystander))).last == Exit("signaled", 129)


async def test_a_signal_to_an_ended_command_spares_the_next(guest):
    await guest.sh("true", id="ended")
    running = await guest.start("sleep 300")
    await guest.ask(SignalCommand("ended", signal.SIGKILL))
    await guest.ask(SignalCommand(running, signal.SIGHUP))
    assert (await guest.ask(AttachCommand(running))).last == Exit("signaled", 129)


async def test_a_timeout_ends_the_whole_tree(guest):
    result = await guest.run("trap '' TERM; (setsid sleep 304 &); sleep 304", timeout_s=1)
    assert result.last == Exit("timed_out", 137)
    await guest.until("! pgrep -fx 'sleep 304'")


async def test_orphans_are_reaped_and_their_cgroups_removed(guest):
    pid, cgroup = (await guest.sh("sleep 0.2 & echo $!; cut -d: -f3 /proc/self/cgroup")).split()
    await guest.until(f"[ ! -e /proc/{pid} ]")
    await guest.until(f"[ ! -e /sys/fs/cgroup{cgroup} ] || grep -x 0::{cgroup} /proc/self/cgroup")


async def test_kill_answers_while_all_cpu_is_taken(guest):
    script = "for i in $(seq 30); do (read < <(sleep 1); while :; do :; done) & done; sleep 1.5"
    command_id, answers = await guest.start_until_output(f"{script}; echo spinning; wait")
    await guest.ask(SignalCommand(command_id, signal.SIGKILL))
    assert (await collect(answers)).last == Exit("signaled", 137)


async def test_taking_all_memory_is_the_commands_own_outcome(own_guest):
    assert (await own_guest.run("tail /dev/zero; exit $?")).last == Exit("out_of_memory", 137)
    assert (await own_guest.run("kill -9 $$")).last == Exit("signaled", 137)


async def test_running_commands_are_limited(own_guest):
    ids = [await own_guest.start(None, argv=["sleep", "300"]) for _ in range(MAX_RUNNING)]
    with refused(Code.TOO_MANY, str(MAX_RUNNING)):
        await own_guest.run("true")
    await own_guest.ask(SignalCommand(ids[0], signal.SIGKILL))
    await own_guest.ask(AttachCommand(ids[0]))
    assert await own_guest.sh("echo room") == "room"


async def test_only_the_newest_ended_commands_are_remembered(guest):
    ids = [await guest.start(None, argv=["nope"], env={"PATH": ""}) for _ in range(MAX_REMEMBERED)]
    await guest.start(None, argv=["nope"])
    with refused(Code.NOT_FOUND):
        await guest.ask(AttachCommand(ids[0]))
    assert (await guest.ask(AttachCommand(ids[-1]))).last == Exit("exited", 127)
