import asyncio
import os

import pytest

from sandlot_shared.domain.errors import Code
from sandlot_shared.protocol.calls import (
    FileEnd,
    FileOptions,
    Move,
    ReadFile,
    RemoveFile,
    WriteFile,
)
from tests.guest.support import refused

MIB = 1024 * 1024
# As E2B's routes write.
IN_PLACE = FileOptions(in_place=True, as_root=True)


async def cut(guest, condition):
    yield bytes(MIB)
    await guest.until(condition)
    raise ConnectionResetError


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


async def test_a_tilde_is_a_home(guest):
    assert (await guest.write("~/t", b"t")).path == "/home/user/t"
    assert (await guest.write("~/t", b"t", user="root")).path == "/root/t"
    assert (await guest.write("~user/u", b"u", user="root")).path == "/home/user/u"
    assert (await guest.write("~$lock", b"")).path == "/home/user/~$lock"
    await guest.ask(Move(b"t", to=b"~/moved/t"))
    assert await guest.read("~/moved/t") == b"t"
    await guest.sh("[ ! -e '~' ]")
    await guest.write("./~", b"named so")
    assert await guest.sh("cat ./~; rm ./~") == "named so"


@pytest.mark.parametrize("options", [FileOptions(), IN_PLACE])
async def test_every_name_of_a_file_gets_the_new_content(guest, options):
    await guest.sh("rm -rf hard; mkdir hard; echo old and long > hard/a; ln hard/a hard/b")
    for content in (b"new", os.urandom(MIB + 1), b""):
        await guest.write("hard/a", content, options=options, mode=0o640)
        assert await guest.read("hard/b") == content
    assert await guest.sh("ls -A hard; stat -c %a hard/b") == "a\nb\n640"


async def test_writes_in_place_at_once_do_not_mix(guest):
    await guest.sh("echo old > contested")
    contents = [letter * size for letter, size in ((b"a", 4 * MIB), (b"b", 3 * MIB), (b"c", 9))]
    await asyncio.gather(*(guest.write("contested", each, options=IN_PLACE) for each in contents))
    assert await guest.read("contested") in contents


@pytest.mark.parametrize(
    "set_up",
    [
        "chown user . f",
        "chown user .; chown daemon:user f",
        "chown user f",
        "chown user . f; cp -a f g; mount --bind g f",
    ],
    ids=["own file", "another's file", "closed folder", "mount point"],
)
async def test_overwriting_keeps_owner_group_mode_and_attributes(guest, set_up):
    folder = await guest.sh(
        f"cd $(mktemp -d); chmod 755 .; echo old > f; chmod 660 f; {set_up}; pwd", user="root"
    )
    path, facts = f"{folder}/f", "ls -A; stat -c '%U %G %a' f"
    python = "python3 -ISc 'import os; {}'".format
    before = await guest.sh(
        python('os.setxattr("f", "user.kept", b"1")') + f"; {facts}", cwd=folder
    )
    await guest.write(path, b"new")
    kept = python('os.getxattr("f", "user.kept")')
    assert await guest.sh(f"{kept} && {facts}", cwd=folder) == before
    assert await guest.read(path) == b"new"


async def test_a_running_program_is_replaced(guest):
    await guest.sh("cp /bin/sleep nap; ./nap 300 &> /dev/null &")
    await guest.until("pgrep -x nap")
    await guest.write("nap", b"new")
    assert await guest.read("nap") == b"new"


@pytest.mark.parametrize("options", [FileOptions(), IN_PLACE])
async def test_a_kernel_setting_is_written(guest, options):
    value = b"%d\n" % (40 + options.in_place)
    await guest.write("/proc/sys/vm/swappiness", value, user="root", options=options)
    assert await guest.read("/proc/sys/vm/swappiness") == value


async def test_a_cut_upload_in_place_keeps_the_old_file_and_leaves_no_new_one(guest):
    await guest.write("direct/old", b"old")
    for name in ("old", "new"):
        with pytest.raises(ConnectionResetError):
            await guest.ask(WriteFile(f"direct/{name}", options=IN_PLACE), cut(guest, "true"))
    await guest.until('[ "$(ls -A direct)" = old ]')
    assert await guest.read("direct/old") == b"old"


async def test_a_disk_with_room_for_the_draft_alone_keeps_a_linked_file(guest):
    await guest.sh("mkdir /small; mount -t tmpfs -o size=3m small /small", user="root")
    await guest.sh("printf old > /small/a; ln /small/a /small/b")
    with refused(Code.DISK_FULL):
        await guest.write("/small/a", bytes(2 * MIB))
    assert await guest.sh("ls -A /small; cat /small/b") == "a\nb\nold"


async def test_a_file_without_a_size_is_read_to_its_end(guest):
    assert (await guest.read("/proc/version")).startswith(b"Linux version")


async def test_a_cut_upload_keeps_the_old_file(guest):
    await guest.write("cut/file", b"old")
    with pytest.raises(ConnectionResetError):
        await guest.ask(WriteFile("cut/file"), cut(guest, "[ -s cut/.sandlot-upload-* ]"))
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
