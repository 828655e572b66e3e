"""Times an SDK that this process cannot import, in a Python of its own."""

import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def timed_program(
    python: str | Path, source: str, environ: Mapping[str, str]
) -> Iterator[Callable[[], list[float]]]:
    """Yields a function that takes one sample, and returns its times in milliseconds.

    For each line that the program reads, it must print one line of times in seconds.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-P", "-B", "-c", source], env=environ, **pipes) as program:

        def sample() -> list[float]:
            print(file=program.stdin, flush=True)
            if not (line := program.stdout.readline()):
                raise RuntimeError(f"the timed program exited with {program.wait()}")
            return [float(seconds) * 1000 for seconds in line.split()]

        yield sample
