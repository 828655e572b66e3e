import io
import os
import random
import stat

import pytest

import sandlot

LARGE = random.Random(0).randbytes(3 * 1024 * 1024 + 1)


def test_write_read_and_remove(box, path):
    name = f"{path}/new folder/ü &+%#?.txt"
    assert box.files.write(name, "héllo").size_bytes == 6
    assert box.run(["cat", name]).stdout == box.files.read_text(name) == "héllo"
    box.files.write(name, b"")
    assert box.files.read(name) == b""
    box.files.remove(name)
    with pytest.raises(sandlot.NotFoundError) as refusal:
        box.files.read(name)
    assert refusal.value.code == "file_not_found"


def test_mode_and_user(box, path):
    box.files.write(path, "secret", mode=0o600, user="root")
    assert box.run(["stat", "-c", "%a %U", path]).stdout == "600 root\n"
    with pytest.raises(sandlot.PermissionDeniedError):
        box.files.read(path)
    with pytest.raises(sandlot.PermissionDeniedError):
        box.files.write("/etc/large", LARGE)


def test_upload_keeps_the_mode_and_download_that_of_the_old_file(box, path, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_bytes(LARGE)
    source.chmod(0o750)
    target.touch(0o600)
    box.files.upload(source, path)
    assert box.run(["stat", "-c", "%a", path]).stdout == "750\n"
    assert box.files.download(path, target) == len(LARGE)
    assert target.read_bytes() == LARGE
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_download_into_a_pipe_leaves_the_pipe_in_place(box, path, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    box.files.write(path, "through")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        box.files.download(path, pipe)
        assert reader.read() == b"through"
    assert pipe.is_fifo()


def test_a_download_into_a_descriptor_keeps_the_file_behind_it(box, path, tmp_path):
    box.files.write(path, "second\n")
    with open(tmp_path / "log", "a", buffering=1) as log:
        log.write("first\n")
        box.files.download(path, f"/dev/fd/{log.fileno()}")
        log.write("third\n")
    assert (tmp_path / "log").read_text() == "first\nsecond\nthird\n"


def test_cut_transfers_start_over(box, link, path, tmp_path):
    faults = [
        link.plan("PUT", cut_request_at=1_500_000),
        link.plan("GET .*/files", cut_reply_at=1_500_000),
    ]
    box.files.write(path, LARGE)
    box.files.download(path, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == LARGE
    assert all(fault.struck.is_set() for fault in faults)


def test_a_failed_download_keeps_the_old_file(sdk, stack, box, link, path, tmp_path):
    box.files.write(path, LARGE)
    (tmp_path / "old").write_text("old")
    link.plan("GET .*/files", cut_reply_at=1_500_000)
    with (
        sdk.Client(link.url, stack.api_key, retry_s=0) as impatient,
        pytest.raises(sandlot.ConnectionFailedError),
    ):
        sdk.Sandbox.get(box.id, client=impatient).files.download(path, tmp_path / "old")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"old": "old"}


def test_streams_that_cannot_rewind_are_not_repeated(box, link, path):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    box.files.write(path, LARGE)
    link.plan("PUT", cut_request_at=1_500_000)
    with pytest.raises(sandlot.ConnectionFailedError):
        box.files.write(path, Pipe(bytes(len(LARGE))))
    link.plan("GET .*/files", cut_reply_at=1_500_000)
    with pytest.raises(sandlot.ConnectionFailedError):
        box.files.download(path, Pipe())
    assert box.files.read(path) == LARGE
