"""Runs a blocking step in a thread while the caller does something else."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager


@contextmanager
def run_in_thread(
    step: Callable[[], None], on_exit: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Runs `step` during the block, and waits for it afterwards.

    The wait continues even on Ctrl-C, so that no clean-up runs while the step is still working.

    `on_exit` is called when the block ends, and can tell the step to stop early.
    """
    with ThreadPoolExecutor(1) as threads:
        outcome = threads.submit(step)
        try:
            yield
        finally:
            interrupt = None
            while not outcome.done():
                try:
                    on_exit()
                    wait([outcome])
                except KeyboardInterrupt as caught:
                    interrupt = caught
            if interrupt:
                raise interrupt
        outcome.result()
