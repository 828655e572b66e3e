import signal

import pytest

import sandlot


def test_run_is_one_request_and_gives_everything(box, link):
    result = box.run("echo out; echo err >&2; exit 3")
    assert (result.stdout, result.stderr) == ("out\n", "err\n")
    assert (result.outcome, result.exit_code, result.truncated) == ("exited", 3, False)
    assert len(link.requests) == 1


def test_a_list_meets_no_shell(box):
    assert box.run(["printf", "%s|", "a b", "$HOME"]).stdout == "a b|$HOME|"


def test_options_reach_the_command(box):
    result = box.run(
        "pwd; id -un; echo $A; cat", cwd="/tmp", user="root", env={"A": "1"}, stdin="é"
    )
    assert result.stdout == "/tmp\nroot\n1\né"
    assert box.run("sleep 300", timeout_s=0.2).outcome == "timed_out"
    with pytest.raises(sandlot.InvalidRequestError, match="UTF-8"):
        box.run("cat", stdin=b"\xff")


def test_check_raises_with_the_result(box):
    with pytest.raises(sandlot.CommandFailedError, match="oops") as failure:
        box.run("echo oops >&2; exit 2", check=True)
    assert failure.value.result.exit_code == 2


def test_split_characters_stay_whole_and_invalid_bytes_stay_exact(box):
    texts = []
    script = r"printf '\360\237'; sleep 0.2; printf '\230\200\377\346'"
    result = box.run(script, on_stdout=texts.append)
    assert result.stdout_bytes == "😀".encode() + b"\xff\xe6"
    assert "".join(texts) == result.stdout == "😀\ufffd\ufffd"


def test_output_beyond_the_servers_text_limit_is_complete(box):
    result = box.run("yes 漢字 | head -n 300000")
    assert result.stdout == "漢字\n" * 300000
    assert not result.truncated


def test_a_stream_gives_output_while_the_command_runs(box):
    with box.stream("echo ready; sleep 300") as output:
        for piece in output:
            assert (piece.stream, piece.text, output.outcome) == ("stdout", "ready\n", None)
            output.command.kill()
    assert (output.outcome, output.exit_code) == ("signaled", 137)


def test_a_background_command_outlives_its_reader_and_takes_signals(box):
    command = box.start("trap 'echo caught; exit 7' USR1; echo ready; while :; do sleep 0.1; done")
    with command.stream() as output:
        assert next(iter(output)).text == "ready\n"
    assert command.info().outcome is None
    command.signal(signal.SIGUSR1)
    result = box.command(command.id).wait()
    assert (result.stdout, result.exit_code) == ("ready\ncaught\n", 7)


def test_output_that_nobody_read_in_time_is_flagged(box, path):
    size = 24 * 1024 * 1024
    command = box.start(f"head -c {size} /dev/zero; touch {path}")
    box.run(f"until [ -e {path} ]; do sleep 0.1; done")
    with command.stream() as output:
        pieces = list(output)
    assert output.truncated
    assert sum(len(piece.data) + piece.lost_bytes for piece in pieces) == size


def test_a_failing_callback_kills_the_command(box):
    def fail(text):
        raise LookupError(text.strip())

    with pytest.raises(LookupError) as failure:
        box.run("echo $$; sleep 300", on_stdout=fail)
    pid = failure.value.args[0]
    assert box.run(f"while kill -0 {pid}; do sleep 0.1; done", timeout_s=30).ok


def test_deleting_the_sandbox_ends_its_command_as_lost(sdk, client, label):
    box = sdk.Sandbox.create(client=client, metadata=label)
    with box.stream("sleep 300") as output:
        box.delete()
        result = output.result()
    assert (result.outcome, result.exit_code) == ("sandbox_lost", None)
