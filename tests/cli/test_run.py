import json
import shlex
import signal

import pytest


def states(client, name):
    return [info.state for info in client.sandboxes(name=name, include_deleted=True)]


def test_run_passes_on_exact_bytes_and_the_code_then_deletes(cli, client, name):
    script = r"printf 'a\377\0\r\n'; printf err >&2; exit 3"
    done = cli("run", "--name", name, "--", "sh", "-c", script)
    assert (done.stdout, done.stderr, done.returncode) == (b"a\xff\0\r\n", b"err", 3)
    assert states(client, name) == ["deleted"]


def test_run_takes_options_input_and_files(cli, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\npwd; id -un; echo $A $B; cat - in/data > out\n")
    (tmp_path / "job.sh").chmod(0o755)
    (tmp_path / "data").write_text("file")
    cli.environment["B"] = "inherited"
    options = "-i -e A=x=1 -e B --cwd /tmp --user root --copy-in job.sh --copy-in data:in/"
    output = cli.text("run", *options.split(), "--copy-out", "out", "./job.sh", stdin=b"pipe ")
    assert output == "/tmp\nroot\nx=1 inherited\n"
    assert (tmp_path / "out").read_text() == "pipe file"


def test_one_failed_copy_out_fails_the_run_but_spares_the_others(cli, tmp_path):
    copies = ("--copy-out", "absent", "--copy-out", "made:kept")
    assert "absent" in cli.error("run", *copies, "touch", "made", code=125)
    assert [file.name for file in tmp_path.iterdir()] == ["kept"]


def test_keep_names_the_sandbox(cli, client, name):
    done = cli("run", "--keep", "--name", name, "true")
    (info,) = client.sandboxes(name=name)
    assert (done.returncode, info.state) == (0, "running")
    assert info.id in done.stderr.decode()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_deletes_the_sandbox(cli, client, name, number):
    with cli.start("run", "--name", name, "sh", "-c", "echo up; sleep 300") as process:
        assert process.stdout.readline() == b"up\n"
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", 128 + number)
    assert states(client, name) == ["deleted"]


def test_a_closed_pipe_deletes_the_sandbox(cli, client, name):
    with cli.start("run", "--name", name, "yes") as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    assert states(client, name) == ["deleted"]


def test_a_lost_sandbox_is_our_failure(cli, name):
    with cli.start("run", "--name", name, "sh", "-c", "echo up; sleep 300") as process:
        assert process.stdout.readline() == b"up\n"
        cli.text("rm", name)
        assert b"lost" in process.stderr.read()
        assert process.wait() == 125


def test_exec_leaves_the_commands_options_to_it(cli, box):
    words = ("--help", "--", "-e", "", "--version", "[1]")
    assert cli.text("exec", box.id, "printf", "%s|", *words) == "|".join(words) + "|"


def test_a_line_for_the_shell_needs_c_and_the_refusal_says_so(cli, box):
    line = "cd /usr && echo \"$PWD\" 'a b'"
    assert cli.text("exec", box.id, "-c", line) == cli.text("run", "-c", line) == "/usr a b\n"
    done = cli("exec", box.id, line)
    assert (done.returncode, done.stdout) == (127, b"")
    assert shlex.split(done.stderr.decode().partition("write: ")[2]) == ["-c", line]
    assert b"-c 'cd /usr'" in cli("exec", box.id, "cd", "/usr").stderr
    assert b"write: " not in cli("exec", box.id, "nosuchprogram", "a b").stderr
    assert "one word" in cli.error("exec", box.id, "-c", "echo", "a", code=125)
    box.files.write("my app", "#!/bin/sh\necho ran\n", mode=0o755)
    assert cli.text("exec", box.id, "./my app") == "ran\n"


def test_exec_codes(cli, box):
    assert "timed out" in cli.error("exec", "--timeout", "0.2", box.id, "sleep", "300", code=124)
    assert "no-such-box" in cli.error("exec", "no-such-box", "true", code=125)
    done = cli("exec", "--json", box.id, "sh", "-c", "echo hi; exit 4")
    assert (done.returncode, json.loads(done.stdout)["stdout"]) == (4, "hi\n")


def test_ctrl_c_reaches_the_command_and_a_second_one_kills_it(cli, box):
    script = "trap 'echo caught' INT; echo $$; while :; do sleep 0.1; done"
    with cli.start("exec", box.id, "sh", "-c", script) as process:
        pid = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == b"caught\n"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert box.run(f"while kill -0 {pid}; do sleep 0.1; done", timeout_s=30).ok
