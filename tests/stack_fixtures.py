"""Fixtures that start stacks. A failed test's report includes their logs."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.prebuilt import use_prebuilt_built_in, use_prebuilt_data
from tests.stacks import Stack, live_stacks, settings_on


@contextmanager
def running_stack(servers=None, pool=0, from_nothing=False, built_ins=(), **settings):
    """Starts a stack on `servers`, in its own database and region, or else on its own servers.

    With `from_nothing` it builds its datastore and base snapshot itself, as a first start does.
    `built_ins` names the templates besides `base` that it gets prebuilt.
    """
    if servers:
        settings = settings_on(servers) | settings
    with Stack(**settings) as stack:
        if not from_nothing:
            use_prebuilt_data(stack)
        for template in built_ins:
            use_prebuilt_built_in(stack, template)
        stack.up(pool=pool)
        yield stack


@pytest.fixture(scope="package")
def stack(servers):
    """Each folder that imports this fixture gets its own stack, which stops after its tests."""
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
