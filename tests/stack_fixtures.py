"""Started stacks for tests, whose logs a failure shows."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.head_start import give_head_start
from tests.stacks import Stack, live_stacks, settings_on


@contextmanager
def running_stack(servers=None, pool=0, from_nothing=False, **settings):
    """A started stack: on `servers` in a database and region of its own, else on private ones."""
    if servers:
        settings = settings_on(servers) | settings
    with Stack(**settings) as stack:
        if not from_nothing:
            give_head_start(stack)
        stack.up(pool=pool)
        yield stack


@pytest.fixture(scope="package")
def stack(servers):
    """A folder that imports it has one of its own, which ends with its tests."""
    with running_stack(servers) as started:
        yield started


@pytest.fixture(scope="module")
def start_stack(servers):
    """Starts stacks that last until the module ends, or until their own `down()`."""
    with ExitStack() as cleanup:

        def start(private_servers=False, pool=0, **settings):
            shared = None if private_servers else servers
            return cleanup.enter_context(running_stack(shared, pool, **settings))

        yield start


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for stack in live_stacks:
            report.sections.append((f"logs of {stack.data_dir}", stack.log_tails()))
    return report
