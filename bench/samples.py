"""Collects timings and prints them."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from sandlot_cli.output import print_table


def alternating(names: Iterable[str], rounds: int) -> Iterator[str]:
    """Each name once in each round. The order flips, so that none always follows another."""
    order = list(names)
    for _ in range(rounds):
        yield from order
        order.reverse()


class Samples:
    def __init__(self) -> None:
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._failures: defaultdict[str, int] = defaultdict(int)
        self._verdicts: list[tuple[str, str, str, str]] = []

    def add(self, name: str, value: float) -> None:
        self._values[name].append(value)

    def fail(self, name: str) -> None:
        self._values.setdefault(name, [])
        self._failures[name] += 1

    @property
    def has_failures(self) -> bool:
        return any(self._failures.values())

    @contextmanager
    def timing(self, *names: str) -> Iterator[Callable[[], None]]:
        """Yields `lap`, which records the time since the start under the next name.

        An error is printed, and counts as a failure of each name that has no time yet.
        """
        remaining = list(names)
        started = time.perf_counter()

        def lap() -> None:
            self.add(remaining.pop(0), (time.perf_counter() - started) * 1000)

        try:
            yield lap
        except Exception as error:
            print(f"{names[0]}: {error!r}", file=sys.stderr)
            for name in remaining or names[-1:]:
                self.fail(name)

    def values(self, name: str) -> list[float]:
        return sorted(self._values[name])

    def percentile(self, name: str, percent: int = 50) -> float:
        """By nearest rank, so with few samples p99 is the slowest."""
        values = self.values(name)
        return values[math.ceil(len(values) * percent / 100) - 1] if values else math.nan

    def compare(self, name: str, baseline: str, at_most: float | None = None) -> None:
        self.judge(
            f"{name} / {baseline}", self.percentile(name) / self.percentile(baseline), at_most
        )

    def judge(
        self, label: str, value: float, at_most: float | None = None, at_least: float = 0
    ) -> None:
        target = f"{at_most}" if at_most else f"at least {at_least}" if at_least else ""
        verdict = "met" if at_least <= value <= (at_most or math.inf) else "MISSED"
        self._verdicts.append((label, f"{value:.2f}", target, verdict if target else ""))

    def report(self) -> None:
        rows = [
            (
                name,
                str(len(values)),
                *(f"{self.percentile(name, percent):.1f}" for percent in (50, 90, 99)),
                str(self._failures[name]),
            )
            for name, values in self._values.items()
        ]
        print_table([("MILLISECONDS", "N", "P50", "P90", "P99", "FAILURES"), *rows])
        print()
        print_table(
            [("FIGURE (A / B: A RATIO OF MEDIANS)", "VALUE", "TARGET", ""), *self._verdicts]
        )
