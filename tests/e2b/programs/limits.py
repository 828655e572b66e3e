"""Starts that find no room. Its arguments are the reason and the ids of two sandboxes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import e2b
from e2b import Sandbox


def is_waited_for(error):
    """Harbor's test."""
    return isinstance(error, e2b.RateLimitException) and "maximum number of concurrent" in str(
        error
    )


def error_of(call):
    try:
        return call()
    except Exception as error:
        return error


def full(why, running, paused):
    calls = Sandbox.create, lambda: Sandbox.fork(running)[0], lambda: Sandbox.connect(paused)
    with ThreadPoolExecutor() as threads:
        errors = list(threads.map(error_of, calls))
    for error in errors:
        assert is_waited_for(error) and why in str(error), repr(error)


full(*sys.argv[1:])
