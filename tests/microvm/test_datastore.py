"""The datastore's image: growing it, and another mount namespace's copy of its mount."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.host import datastore, filesystem
from sandlot_worker.microvm.host.programs import run_program
from sandlot_worker.microvm.layout import Layout


@pytest.fixture
def place(tmp_path):
    folder, image = tmp_path / "volume", tmp_path / "volume.img"
    datastore._format(image, 1)
    datastore.mount_datastore(folder, image, 1)
    yield folder, image
    datastore.unmount_datastore(folder, image)
    assert not devices(image)


def devices(image):
    return run_program("losetup", "--noheadings", "--output=NAME", "--associated", image).split()


@contextmanager
def another_namespace(cwd):
    argv = ["unshare", "--mount", "--propagation=private", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(argv, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        yield


def test_the_copy_of_the_mount_is_ended_too(place):
    folder, image = place
    (folder / "note").write_text("kept")
    with another_namespace("/"):
        datastore.unmount_datastore(folder, image)
        assert not devices(image)
        datastore.mount_datastore(folder, image, 1)
        assert (folder / "note").read_text() == "kept"


def test_a_datastore_that_stays_in_use_there_is_never_mounted_from_two_devices(place):
    folder, image = place
    (folder / "note").write_text("kept")
    before = devices(image)
    with another_namespace(folder):
        datastore.unmount_datastore(folder, image)
        assert not folder.is_mount()
        datastore.mount_datastore(folder, image, 1)
        assert devices(image) == before
        assert (folder / "note").read_text() == "kept"


def test_guests_disks_are_closed_to_others_in_a_folder_made_beforehand(place, tmp_path):
    layout = Layout(HostSettings(data_dir=str(tmp_path)))
    layout.root.mkdir()
    layout.root.chmod(0o777)
    with open(layout.lock()):
        assert [each.stat().st_mode & 0o077 for each in (layout.root, place[1])] == [0, 0]


def test_a_datastore_grows_with_its_files_and_never_shrinks(place):
    folder, image = place
    (folder / "kept").write_text("as it was")
    for size_gib in (3, 2):
        datastore.mount_datastore(folder, image, size_gib)
        assert shutil.disk_usage(folder).total == 3 * 2**30
    datastore.unmount_datastore(folder, image)
    datastore.mount_datastore(folder, image, 4)
    assert shutil.disk_usage(folder).total == 4 * 2**30
    assert (folder / "kept").read_text() == "as it was"


def test_a_datastore_has_room_for_its_records_before_data_can_take_it(place):
    assert filesystem.metadata_bytes(place[0]) >= 64 * 2**20
