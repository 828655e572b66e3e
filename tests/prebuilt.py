"""Data that is built once for a test run and copied into each stack, so that stacks start quickly.

It is the guest image, base snapshots, their stored objects and an empty PostgreSQL cluster. The
code that builds them for a user builds them here too. `make chaos` runs outside pytest,
where `share_datastore` and `copy_empty_cluster` do nothing.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from sandlot import Sandbox
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.up import postgres
from sandlot_shared.runtime.files import reflink
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.host.datastore import mount_datastore, unmount_datastore
from sandlot_worker.microvm.layout import Layout
from tests.stacks import Stack

# Names the folder of the prebuilt data. The xdist workers inherit it from pytest's main process.
_HOME_VARIABLE = "SANDLOT_TEST_PREBUILT_DIR"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        home = Path(tempfile.mkdtemp(prefix="sandlot-prebuilt-"))
        os.environ[_HOME_VARIABLE] = str(home)
        config.add_cleanup(lambda: _remove(home))


def use_prebuilt_data(stack):
    """Call this before the stack first starts."""
    first, folder = DataFolder(_made_once("data", _make_data_folder)), DataFolder(stack.data_dir)
    claim_on_shared_datastore(stack)
    if "SANDLOT_DATABASE_URL" not in stack.environ:
        copy_empty_cluster(folder.postgres)
    # The base snapshot trusts a root certificate that is derived from this key.
    shutil.copy(first.encryption_key, folder.encryption_key)
    shutil.copytree(first.snapshots / "public", folder.snapshots / "public")


def use_prebuilt_built_in(stack, template):
    """Adds a built-in template's disk and base snapshot, after `use_prebuilt_data`.

    The snapshot has the template's default size. A sandbox of another size costs a boot.
    """
    made = _made_once(f"built-in-{template}", partial(_make_built_in, template))
    datastore, objects = _layout(stack.data_dir).datastore, DataFolder(stack.data_dir).snapshots
    _add_files(reflink, made / "volume", datastore)
    _add_files(os.link, made / "public", objects / "public")


def claim_on_shared_datastore(stack, worker_id=None):
    """Marks the data folder as Sandlot's, since `up` refuses an unmarked folder with content."""
    stack.data_dir.mkdir()
    DataFolder(stack.data_dir).claim(worker_id)
    share_datastore(stack.data_dir, stack.after_down)


def share_datastore(data_dir, cleanup):
    """Gives a worker a folder on the prebuilt datastore, with reflinks of the image and base."""
    if _HOME_VARIABLE in os.environ:
        theirs, ours = _layout(_made_once("data", _make_data_folder)), _layout(data_dir)
        ours.root.mkdir(mode=0o700)
        datastore = cleanup.enter_context(tempfile.TemporaryDirectory(dir=theirs.datastore))
        ours.datastore.symlink_to(datastore)
        subprocess.run(
            ["cp", "-a", "--reflink", theirs.images, theirs.bases, datastore], check=True
        )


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
    mount_datastore(layout.datastore, layout.datastore_image, HostSettings().volume_gib)


def _make_built_in(template, path):
    kept = _layout(_made_once("data", _make_data_folder)).datastore / path.name
    for folder in (path, kept):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    (path / "volume").symlink_to(kept)
    with Stack() as stack:
        use_prebuilt_data(stack)
        stack.up()
        with stack.client() as client, Sandbox.create(template=template, client=client) as box:
            box.suspend()
        ours = _layout(stack.data_dir)
        subprocess.run(["cp", "-a", "--reflink", ours.images, ours.bases, kept], check=True)
        _add_files(os.link, DataFolder(stack.data_dir).snapshots / "public", path / "public")


def _add_files(how, source, target):
    for path in source.rglob("*"):
        copy = target / path.relative_to(source)
        if path.is_file() and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            how(path, copy)


def _remove(home):
    layout = _layout(home / "data")
    unmount_datastore(layout.datastore, layout.datastore_image)
    shutil.rmtree(home)


def _layout(data_dir):
    return Layout(HostSettings(data_dir=str(data_dir)))
