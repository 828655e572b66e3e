"""`sandlot up` without `--detach`, on outside servers."""

import json
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.prebuilt import use_prebuilt_data
from tests.stacks import Stack, footprint, settings_on


@pytest.fixture(scope="module")
def outside(servers):
    with Stack(listen="127.0.0.1:0", pool_size=0, **settings_on(servers)) as stack:
        use_prebuilt_data(stack)
        yield stack


@contextmanager
def up_until(stack, words):
    argv = [*stack.command, "up", "--data-dir", stack.data_dir]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(argv, env=stack.environ, **output) as up:
        try:
            assert any(words in line for line in up.stdout), stack.log_tails()
            yield up
            up.communicate(timeout=120)
        finally:
            up.kill()


def test_an_interrupted_first_start_leaves_nothing(servers):
    with Stack(listen="127.0.0.1:0", pool_size=0, **settings_on(servers)) as stack:
        with up_until(stack, "Waiting for the worker") as up:
            up.send_signal(signal.SIGINT)
        assert not footprint(stack.data_dir)


def test_sigterm_stops_the_stack(outside):
    with up_until(outside, "Ctrl-C") as up:
        status = json.loads(outside.cli("status", "--json").stdout)
        assert [each["name"] for each in status["processes"]] == [
            "scheduler",
            "worker",
            "snapshotter",
            "api",
        ]
        up.terminate()
    assert up.returncode == 0
    assert not footprint(outside.data_dir)


def test_down_from_elsewhere_ends_it(outside):
    with up_until(outside, "Ctrl-C") as up:
        outside.down()
    assert up.returncode == 0


def test_a_process_that_keeps_dying_fails_the_start_with_its_own_words(servers):
    # The worker alone reads this address, and finds NATS there.
    taken = servers.nats_url.removeprefix("nats://")
    with Stack(listen="127.0.0.1:0", worker_listen=taken, **settings_on(servers)) as stack:
        use_prebuilt_data(stack)
        result = stack.cli("up", "--data-dir", stack.data_dir, check=False)
        assert result.returncode == 1
        assert "worker keeps dying" in result.stderr
        assert "SANDLOT_WORKER_LISTEN" in result.stderr
        assert not footprint(stack.data_dir)
