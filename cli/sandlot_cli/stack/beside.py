"""Runs a blocking step beside another."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager


@contextmanager
def beside(step: Callable[[], None], hurry: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Ends only after `step`, even on Ctrl-C: a clean-up must not meet it at work.

    `hurry` is called when the block has ended.
    """
    with ThreadPoolExecutor(1) as threads:
        outcome = threads.submit(step)
        try:
            yield
        finally:
            interrupt = None
            while not outcome.done():
                try:
                    hurry()
                    wait([outcome])
                except KeyboardInterrupt as caught:
                    interrupt = caught
            if interrupt:
                raise interrupt
        outcome.result()
