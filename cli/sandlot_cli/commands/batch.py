"""Applies a command to several sandboxes or snapshots, and continues when one of them fails."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from sandlot import (
    ApiError,
    AuthenticationError,
    ChildFailure,
    Operation,
    OperationFailedError,
    Sandbox,
    UnavailableError,
)
from sandlot_cli.errors import CliError
from sandlot_cli.output import print_json, print_table, warn

T = TypeVar("T")


def for_each(references: Sequence[str], act: Callable[[Sandbox], T]) -> Iterator[tuple[str, T]]:
    if not references:
        raise CliError("name at least one sandbox")
    return for_each_reference(references, lambda reference: act(Sandbox.get(reference)))


def for_each_reference(
    references: Sequence[str], act: Callable[[str], T]
) -> Iterator[tuple[str, T]]:
    """Yields the successes, and reports each failure on standard error."""
    for reference in references:
        try:
            result = act(reference)
        except (AuthenticationError, UnavailableError):
            raise
        except (ApiError, OperationFailedError) as error:
            warn(error.message if reference in error.message else f"{reference}: {error.message}")
        else:
            yield reference, result


def remove_named(kind: str, names: Sequence[str], delete: Callable[[str], object]) -> int:
    """Deletes each, prints the names of those that were deleted, and returns the exit status."""
    if not names:
        raise CliError(f"name at least one {kind}")
    removed = [each for each, _ in for_each_reference(names, delete)]
    print_table([each] for each in removed)
    return int(len(removed) < len(names))


def print_operations(successes: Iterable[tuple[str, Operation]], wait: bool, json: bool) -> int:
    """Prints the operations, and returns their number."""
    # Finish all the work before printing, so that a closed pipe cannot stop it halfway.
    done = list(successes)
    if json:
        print_json([operation for _, operation in done])
    else:
        for reference, operation in done:
            print(reference if wait else operation.id)
    return len(done)


def print_children(running: Sequence[Sandbox], failures: Sequence[ChildFailure], json: bool) -> int:
    """The outcome of a fork or a batch. Returns the exit code."""
    for failure in failures:
        warn(f"{failure.sandbox_id} failed: {failure.message} ({failure.code})")
    if json:
        print_json([each.info() for each in running])
    else:
        print_table([each.id] for each in running)
    return int(bool(failures))
