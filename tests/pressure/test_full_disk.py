"""The datastore has room, but the disk under its sparse image has none."""

import shutil
import subprocess

import pytest

from sandlot_worker.microvm.host.filesystem import is_read_only
from tests.api_fixtures import Api
from tests.chaos.hosts import frozen
from tests.pressure.small_disks import (
    FILL,
    MIB,
    datastore_of,
    leaving_free,
    round_trip,
    stack_on_a_small_disk,
    start,
    stopped_for_disk,
    wake_once_there_is_room,
)
from tests.stacks import eventually


@pytest.fixture(scope="module")
def stack(servers, tmp_path_factory):
    with stack_on_a_small_disk(4, servers, store_url=tmp_path_factory.mktemp("store")) as started:
        yield started


def free_mib(stack):
    return shutil.disk_usage(stack.data_dir).free // MIB


def test_the_owner_gets_at_its_data_and_a_delete_gives_the_room_back(api, stack):
    filler = api.create()
    step = datastore_of(stack) / "steps" / "cached.disk"
    step.write_bytes(bytes(4096))
    with leaving_free(stack.data_dir, 880):
        start(api, filler, f"echo precious > small; sync; {FILL}")
        assert stopped_for_disk(api, filler) == "paused"
        assert not step.exists()
        # What a database on the same disk can still write.
        assert free_mib(stack) > 512

        snapshot_id = api.do("snapshots", filler)["result"]["snapshot_id"]
        assert api.info(filler)["state"] == "paused"
        api.do("delete", filler)

        @eventually
        def has_shrunk():
            assert free_mib(stack) > 840

        has_shrunk()
    copy = api.create(snapshot_id=snapshot_id)
    assert api.output(copy, "kill $(cat pid); cat small") == "precious"


def test_a_write_that_fails_only_at_writeback_ends_the_guest_and_the_datastore_recovers(stack):
    with Api(stack) as api:
        box, datastore = api.create(), datastore_of(stack)
        (scratch := datastore / "scratch").mkdir()
        api.output(box, "echo kept > old; sync; sync")
        # Past the guest's cache, and with no flush by which the VMM could learn of a failure.
        api.output(box, "yes | dd of=new bs=1M count=40 iflag=fullblock oflag=direct")
        with frozen([stack.pid("worker")]):
            ballast = stack.data_dir / "ballast"
            subprocess.run(["fallocate", "--length", "4G", ballast], check=False)
            # A commit may fit in blocks that the image has already, so go on until one does not.
            for number in range(200):
                subprocess.run(["sync", "--file-system", datastore], check=False)
                if is_read_only(datastore):
                    break
                names = [f"{number}-{each}".ljust(200, "x") for each in range(500)]
                subprocess.run(["touch", *names], cwd=scratch, check=False)
        assert stopped_for_disk(api, box) == "failed"
        assert is_read_only(datastore)

        ballast.unlink()
        wake_once_there_is_room(api, box, memory=False)
        assert api.output(box, "cat old") == "kept"
        assert round_trip(api, api.create(), b"new bytes") == b"new bytes"
