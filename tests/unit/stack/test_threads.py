import signal
import threading
import time

import pytest

from sandlot_cli.stack.up.threads import run_in_thread


def test_ctrl_c_waits_for_the_step():
    block_ended, step_ended = threading.Event(), threading.Event()

    def step():
        block_ended.wait()
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        step_ended.set()

    # A run in the background inherits an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), run_in_thread(step):
            block_ended.set()
    finally:
        signal.signal(signal.SIGINT, before)
    assert step_ended.is_set()


def test_the_step_is_hurried_once_the_block_has_ended():
    hurried, was_hurried = threading.Event(), []
    with run_in_thread(lambda: was_hurried.append(hurried.wait(60)), hurried.set):
        assert not hurried.is_set()
    assert was_hurried == [True]


def test_the_steps_error_is_raised():
    with (
        pytest.raises(ValueError, match="not a number"),
        run_in_thread(lambda: int("not a number")),
    ):
        pass
