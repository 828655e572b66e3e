"""Spares a stack what is alike in each: the guest image's copy, a base snapshot, their upload, and
an empty PostgreSQL cluster.

Each is made once for the whole run, by the code that makes it for a user. `make chaos` runs outside
pytest, where `share_volume` and `copy_empty_cluster` do nothing.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from sandlot import Sandbox
from sandlot_cli.stack import postgres
from sandlot_cli.stack.data_folder import DataFolder
from sandlot_shared.settings import HostSettings
from sandlot_worker.host.volume import mount_volume, unmount_volume
from sandlot_worker.machines.layout import Layout
from tests.stacks import Stack

# The processes that run the tests inherit it from the one that starts them.
_HOME_VARIABLE = "SANDLOT_TEST_HEAD_START"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        home = Path(tempfile.mkdtemp(prefix="sandlot-head-start-"))
        os.environ[_HOME_VARIABLE] = str(home)
        config.add_cleanup(lambda: _remove(home))


def give_head_start(stack):
    """Before its first start."""
    first, folder = DataFolder(_made_once("data", _make_data_folder)), DataFolder(stack.data_dir)
    claim_on_shared_volume(stack)
    if "SANDLOT_DATABASE_URL" not in stack.environ:
        copy_empty_cluster(folder.postgres)
    # The base trusts the root certificate that follows from this key.
    shutil.copy(first.encryption_key, folder.encryption_key)
    shutil.copytree(first.snapshots / "public", folder.snapshots / "public")


def claim_on_shared_volume(stack, worker_id=None):
    """A folder that holds anything but is not claimed would be refused as someone else's."""
    stack.data_dir.mkdir()
    DataFolder(stack.data_dir).claim(worker_id)
    share_volume(stack.data_dir, stack.after_down)


def share_volume(data_dir, cleanup):
    """Gives a new worker a folder on the first stack's volume, with its image and its base."""
    if _HOME_VARIABLE in os.environ:
        theirs, ours = _layout(_made_once("data", _make_data_folder)), _layout(data_dir)
        ours.root.mkdir(mode=0o700)
        volume = cleanup.enter_context(tempfile.TemporaryDirectory(dir=theirs.volume))
        ours.volume.symlink_to(volume)
        subprocess.run(["cp", "-a", "--reflink", theirs.images, theirs.bases, volume], check=True)


def copy_empty_cluster(target):
    """Returns `target`, for `postgres.prepare`."""
    if _HOME_VARIABLE in os.environ:
        empty = _made_once("postgres", lambda path: postgres.prepare(path, path.parent / "socket"))
        subprocess.run(["cp", "-a", empty, target], check=True)
    return target


def _made_once(name, make):
    path = Path(os.environ[_HOME_VARIABLE], name)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.with_suffix(".ready").exists():
            make(path)
            path.with_suffix(".ready").touch()
    return path


def _make_data_folder(path):
    stack = Stack(data_name=path)
    try:
        stack.up()
        with stack.client() as client, Sandbox.create(client=client) as box:
            box.suspend()
    finally:
        stack.down(force=True)
        shutil.rmtree(stack.folder)
    layout = _layout(path)
    mount_volume(layout.volume, layout.volume_image, HostSettings().volume_gib)


def _remove(home):
    layout = _layout(home / "data")
    unmount_volume(layout.volume, layout.volume_image)
    shutil.rmtree(home)


def _layout(data_dir):
    return Layout(HostSettings(data_dir=str(data_dir)))
