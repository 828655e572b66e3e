"""A stack stops and starts with a full datastore, since that is how its operator makes room."""

import os
from contextlib import suppress

import pytest

from sandlot import Sandbox
from tests.microvm.test_datastore import another_namespace
from tests.stack.test_host_checks import problems
from tests.stack_fixtures import running_stack
from tests.stacks import eventually


@pytest.mark.soak_only
def test_with_a_full_datastore_up_starts_and_doctor_says_so():
    with running_stack(from_nothing=True, volume_gib=4) as stack, stack.client() as client:
        box = Sandbox.create(client=client)
        box.suspend()
        with (stack.data_dir / "worker/volume/filler").open("wb") as file:
            for step in (2**26, 2**20, 2**12):
                with suppress(OSError):
                    while True:
                        os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), step)
        with another_namespace("/"):
            stack.down()
            stack.up(pool=1)

        @eventually
        def is_noticed():
            said = problems(stack)
            assert "the disk is full" in said and "short of disk" in said

        is_noticed()
        box.delete()
