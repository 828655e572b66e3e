"""Spares a stack what is alike in each: the guest image's copy, a base snapshot, and their upload.

One real stack makes these for the whole run. The others get reflinks, in a folder on its volume.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from sandlot import Sandbox
from sandlot_cli.stack.data_folder import DataFolder
from sandlot_shared.settings import HostSettings
from sandlot_worker.host.volume import mount_volume, unmount_volume
from sandlot_worker.machines.layout import Layout

# The processes that run the tests inherit it from the one that starts them.
_HOME_VARIABLE = "SANDLOT_TEST_HEAD_START"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        home = Path(tempfile.mkdtemp(prefix="sandlot-head-start-"))
        os.environ[_HOME_VARIABLE] = str(home)
        config.add_cleanup(lambda: _remove(home))


def give_head_start(stack):
    """Before its first start."""
    first, folder = _first_data_folder(type(stack)), DataFolder(stack.data_dir)
    theirs, ours = _layout(first.path), _layout(folder.path)
    folder.path.mkdir()
    folder.claim()
    ours.root.mkdir(mode=0o700)
    volume = stack.after_down.enter_context(tempfile.TemporaryDirectory(dir=theirs.volume))
    ours.volume.symlink_to(volume)
    subprocess.run(["cp", "-a", "--reflink", theirs.images, theirs.bases, volume], check=True)
    # The base trusts the root certificate that follows from this key.
    shutil.copy(first.encryption_key, folder.encryption_key)
    shutil.copytree(first.snapshots / "public", folder.snapshots / "public")


def _first_data_folder(new_stack):
    home = Path(os.environ[_HOME_VARIABLE])
    layout = _layout(home / "data")
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "ready").exists():
            _store_one_sandbox(new_stack(data_name=home / "data"))
            mount_volume(layout.volume, layout.volume_image, HostSettings().volume_gib)
            (home / "ready").touch()
    return DataFolder(home / "data")


def _store_one_sandbox(stack):
    try:
        stack.up()
        with stack.client() as client, Sandbox.create(client=client) as box:
            box.suspend()
    finally:
        stack.down(force=True)
        shutil.rmtree(stack.folder)


def _remove(home):
    layout = _layout(home / "data")
    unmount_volume(layout.volume, layout.volume_image)
    shutil.rmtree(home)


def _layout(data_dir):
    return Layout(HostSettings(data_dir=str(data_dir)))
