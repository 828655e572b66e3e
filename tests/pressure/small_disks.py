"""Stacks whose data folder is a small file system of their own, so that tests may fill it."""

import os
import shutil
from contextlib import contextmanager

from sandlot_worker.microvm.host import filesystem
from sandlot_worker.microvm.host.programs import run_program
from tests.api_fixtures import WAIT
from tests.stacks import Stack, eventually, settings_on

MIB = 1024**2
# 3.3 GiB, far more than a test leaves free.
PATTERN = "for _ in {1..422}; do cat /dev/shm/seed || break; done"
FILL = f"head -c 8M /dev/urandom > /dev/shm/seed; echo $BASHPID > pid; {PATTERN} > large"


@contextmanager
def stack_on_a_small_disk(disk_gib, servers=None, **settings):
    """ext4 cannot reflink, so the worker puts its datastore's image on it."""
    with Stack(**(settings_on(servers) if servers else {}), **settings) as stack:
        image = stack.folder / "disk.img"
        stack.data_dir.mkdir()
        run_program("mkfs.ext4", "-q", "-m0", image, f"{disk_gib}G")
        run_program("mount", "-o", "loop", image, stack.data_dir)
        stack.after_down.callback(run_program, "umount", "--lazy", stack.data_dir)
        stack.up()
        yield stack


def datastore_of(stack):
    return stack.data_dir / "worker" / "volume"


@contextmanager
def leaving_free(folder, free_mib):
    """Takes the rest without writing it."""
    filesystem.commit(folder)
    ballast = folder / f"ballast-{free_mib}"
    size_bytes = shutil.disk_usage(folder).free - free_mib * MIB
    run_program("fallocate", "--length", str(size_bytes), ballast)
    # btrfs may have taken a further 256 MiB for its own records.
    filesystem.commit(folder)
    if (missing_bytes := free_mib * MIB - shutil.disk_usage(folder).free) > 0:
        os.truncate(ballast, max(size_bytes - missing_bytes, 0))
        filesystem.commit(folder)
    try:
        yield
    finally:
        ballast.unlink()


def start(api, sandbox_id, shell):
    api.output(sandbox_id, f"(sleep 1; {shell}) > /dev/null 2>&1 &")


@eventually
def stopped_for_disk(api, sandbox_id):
    """Returns its state."""
    info = api.info(sandbox_id)
    assert info["cause"] == "host_disk_full", info
    return info["state"]


def try_to_wake(api, sandbox_id, **body):
    """The error's code, or None."""
    answer = api.post(f"/v1/sandboxes/{sandbox_id}/wake", params=WAIT, json=body)
    return (answer.raise_for_status().json()["error"] or {}).get("code")


@eventually
def wake_once_there_is_room(api, sandbox_id, **body):
    assert try_to_wake(api, sandbox_id, **body) is None


def round_trip(api, sandbox_id, content):
    """What comes back from the sandbox's disk."""
    path, query = f"/v1/sandboxes/{sandbox_id}/files", {"path": "upload"}
    answer = api.put(path, params=query, content=content)
    assert answer.is_success, (answer.text, api.info(sandbox_id))
    api.output(sandbox_id, "sync; echo 3 > /proc/sys/vm/drop_caches", user="root")
    return api.get(path, params=query).raise_for_status().content
