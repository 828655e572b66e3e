import os

import pytest

from sandlot_shared.calls import FileEnd, ReadFile, RemoveFile, WriteFile
from sandlot_shared.errors import Code
from tests.guest.support import refused

MIB = 1024 * 1024


@pytest.mark.parametrize("size", [0, 1, 256 * 1024 + 1, 24 * MIB])
async def test_a_file_round_trips(guest, size):
    data = os.urandom(size)
    assert await guest.write("a/b/data", data) == FileEnd("/home/user/a/b/data", size)
    assert await guest.read("/home/user/a/b/data") == data
    assert await guest.sh("stat -c '%U %a' a a/b/data") == "user 755\nuser 644"


async def test_any_name_works(guest):
    name = "-odd \n'名\udcff" + "x" * 240
    await guest.write(name, b"odd")
    assert await guest.read(name) == b"odd"
    await guest.ask(RemoveFile(name))
    with refused(Code.FILE_NOT_FOUND):
        await guest.read(name)


async def test_overwriting_keeps_mode_owner_and_symlink(guest):
    await guest.write("tool", b"#!/bin/sh\necho old\n", mode=0o750)
    await guest.sh("ln -s tool link")
    await guest.write("/home/user/link", b"#!/bin/sh\n", b"echo new\n", user="root")
    assert await guest.sh("./tool; stat -c '%U %a' tool; readlink link") == "new\nuser 750\ntool"


async def test_a_file_without_a_size_is_read_to_its_end(guest):
    assert (await guest.read("/proc/version")).startswith(b"Linux version")


async def test_a_cut_upload_keeps_the_old_file(guest):
    async def cut():
        yield bytes(MIB)
        await guest.until("[ -s cut/.sandlot-upload-* ]")
        raise ConnectionResetError

    await guest.write("cut/file", b"old")
    with pytest.raises(ConnectionResetError):
        await guest.ask(WriteFile("cut/file"), cut())
    await guest.until('[ "$(ls -A cut)" = file ]')
    assert await guest.read("cut/file") == b"old"


async def test_a_full_disk_ends_the_upload_and_keeps_the_old_file(own_guest):
    async def plenty():
        for _ in range(256):
            yield bytes(MIB)
        pytest.fail("the upload went on")

    await own_guest.write("full/file", b"old")
    await own_guest.sh("fallocate -l $(( $(df --output=avail -B1 / | tail -1) - 2**21 )) filler")
    with refused(Code.DISK_FULL, "full/file"):
        await own_guest.ask(WriteFile("full/file"), plenty())
    assert await own_guest.sh("ls -A full; cat full/file") == "file\nold"


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (ReadFile("missing"), Code.FILE_NOT_FOUND),
        (ReadFile("/etc/passwd/below"), Code.FILE_NOT_FOUND),
        (RemoveFile("missing"), Code.FILE_NOT_FOUND),
        (ReadFile("/etc/shadow"), Code.PERMISSION_DENIED),
        (WriteFile("/etc/new"), Code.PERMISSION_DENIED),
        (WriteFile("/etc/new/below"), Code.PERMISSION_DENIED),
        (WriteFile("read-only"), Code.PERMISSION_DENIED),
        (RemoveFile("/etc/passwd"), Code.PERMISSION_DENIED),
        (ReadFile("folder"), Code.INVALID_REQUEST),
        (WriteFile("folder"), Code.INVALID_REQUEST),
        (WriteFile("new-folder/"), Code.INVALID_REQUEST),
        (WriteFile("read-only/below"), Code.INVALID_REQUEST),
        (RemoveFile("folder"), Code.INVALID_REQUEST),
        (ReadFile("fifo"), Code.INVALID_REQUEST),
        (WriteFile("fifo"), Code.INVALID_REQUEST),
        (ReadFile("/dev/zero"), Code.INVALID_REQUEST),
        (ReadFile("x" * 300), Code.INVALID_REQUEST),
    ],
)
async def test_a_refusal_has_its_code_and_names_the_path(guest, call, code):
    await guest.sh(
        "[ -p fifo ] || { mkdir folder; mkfifo fifo; install -m444 /dev/null read-only; }"
    )
    with refused(code, call.path):
        await guest.ask(call)


async def test_root_may_read_what_user_may_not(guest):
    assert (await guest.read("/etc/shadow", user="root")).startswith(b"root:")
