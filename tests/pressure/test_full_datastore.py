"""A full datastore stops the sandbox that fills it, and loses nobody's bytes. On either VMM."""

import hashlib
import os
import random
import signal
from contextlib import suppress

import pytest

from sandlot_worker.microvm.host import filesystem
from tests.api_fixtures import WAIT, Api, refused
from tests.pressure.small_disks import (
    FILL,
    MIB,
    PATTERN,
    datastore_of,
    leaving_free,
    round_trip,
    stack_on_a_small_disk,
    start,
    stopped_for_disk,
    try_to_wake,
    wake_once_there_is_room,
)
from tests.stacks import eventually


@pytest.fixture(scope="module")
def stack():
    with stack_on_a_small_disk(12, volume_gib=4) as started:
        yield started


def restart_worker(stack):
    """`Stack.kill` would wait for a worker that has room."""
    working = stack.data_dir / "worker" / "working"
    working.unlink()
    os.kill(stack.pid("worker"), signal.SIGKILL)

    @eventually
    def is_back():
        assert working.exists()

    is_back()


def test_the_filler_is_held_and_its_neighbour_keeps_its_bytes(api, stack):
    content = random.Random(0).randbytes(30_000_000)
    with Api(stack, stack.new_tenant("neighbour")) as theirs:
        api.post("/v1/volumes", json={"name": "work", "size_mib": 16}).raise_for_status()
        filler = api.create(disk_mib=4080, volumes=[{"name": "work", "path": "/work"}])
        neighbour = theirs.create()
        with leaving_free(datastore_of(stack), 1000):
            start(api, filler, FILL)
            assert stopped_for_disk(api, filler) == "paused"
            assert api.history(sandbox_id=filler, type="sandbox.held")
            answer = api.post(f"/v1/sandboxes/{filler}/commands", json={"shell": "true"})
            refused(answer, 409, "wrong_state", "host_disk_full")
            # It cannot write out its volume's files.
            for request in (
                ("POST", "/v1/volumes/work/commit"),
                ("DELETE", f"/v1/sandboxes/{filler}"),
            ):
                error = api.request(*request, params=WAIT).json()["error"]
                assert "wake it first" in error["message"]

            late = theirs.begin_create(queue_timeout_s=900)
            assert round_trip(theirs, neighbour, content) == content
            assert theirs.info(neighbour)["state"] == "running"

            # Neither a restart of the worker nor a wake lets it go on while there is no room.
            # The rest is taken under the image, where the free space is exact.
            filesystem.commit(datastore_of(stack))
            with leaving_free(stack.data_dir, 250):
                restart_worker(stack)
                assert try_to_wake(api, filler) == "host_disk_full"
            assert theirs.get(late.headers["Location"]).json()["state"] != "succeeded"

        wake_once_there_is_room(api, filler)
        api.output(filler, "kill $(cat pid); sleep 1; sync")
        api.output(filler, "echo 3 > /proc/sys/vm/drop_caches", user="root")
        api.output(filler, f"{PATTERN} | cmp -n $(stat -c %s large) - large")
        assert theirs.finish(late)["state"] == "succeeded"


def test_a_guest_does_not_run_past_a_write_that_the_host_failed(api, stack):
    box, datastore = api.create(), datastore_of(stack)
    api.output(box, "echo kept > old; sync")
    # So suddenly that the worker has no time to freeze anyone.
    with leaving_free(datastore, 64), (datastore / "rest").open("wb") as rest:
        for step in (8 * MIB, MIB, 4096):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(rest.fileno(), rest.seek(0, os.SEEK_END), step)
        write = "yes | dd of=new bs=1M count=8 iflag=fullblock conv=fsync; echo $? > /dev/shm/end"
        api.post(f"/v1/sandboxes/{box}/commands", json={"shell": write})
        state = stopped_for_disk(api, box)
        (datastore / "rest").unlink()

    # QEMU tries the write again. Firecracker cannot, so its guest was ended before it learned.
    (worker,) = api.get("/v1/workers").json()["items"]
    assert state == {"qemu": "paused", "firecracker": "failed"}[worker["vmm"]]
    wake_once_there_is_room(api, box, memory=state == "paused")
    assert api.output(box, "cat old") == "kept"
    if state == "paused":

        @eventually
        def has_succeeded():
            assert api.output(box, "cat /dev/shm/end") == "0"

        has_succeeded()
        api.output(box, "echo 3 > /proc/sys/vm/drop_caches", user="root")
        assert api.output(box, "md5sum < new")[:32] == hashlib.md5(b"y\n" * 4 * MIB).hexdigest()
