import asyncio
import os
import signal
import stat

from sandlot_shared.protocol import calls
from tests.guest.support import Guest, pieces

IN_PLACE = calls.FileOptions(in_place=True, as_root=True)
TREE = (
    calls.Entry(b"folder", stat.S_IFDIR | 0o755, 0, 0),
    *(
        piece
        for number in range(50)
        for piece in (calls.Entry(b"folder/%d" % number, stat.S_IFREG | 0o644, 1, 0), b"x")
    ),
)
# Each call, what it sends, and a check of its effect.
CHANGES = [
    (calls.WriteFile(b"new/file"), [b"one"], "[ $(< new/file) = one ]"),
    (calls.WriteFile(b"plain"), [b"two"], "[ $(< plain) = two ]"),
    (calls.WriteFile(b"linked"), [b"three"], "[ $(< link) = three ]"),
    (calls.WriteFile(b"direct", options=IN_PLACE), [b"four"], "[ $(< direct) = four ]"),
    (calls.WriteTree(b"tree"), TREE, "[ $(cat tree/folder/* | wc -c) = 50 ]"),
    (calls.MakeFolder(b"made/deep"), [], "[ -d made/deep ]"),
    (calls.ChangeMode(b"plain", mode=0o700), [], "[ -x plain ]"),
    (calls.Move(b"from", to=b"made/to"), [], "[ -e made/to -a ! -e from ]"),
    (calls.RemoveFile(b"doomed"), [], "[ ! -e doomed ]"),
    (calls.RemoveTree(b"full"), [], "[ ! -e full ]"),
]
SET_UP = "mkdir -p full/a; touch plain linked from doomed; ln linked link; sync"


async def flushes(guest):
    """How many the guest has sent to its disk. It sends none if the VMM would ignore them."""
    return int((await guest.read("/proc/diskstats")).partition(b" vda ")[2].split()[15])


async def test_an_acknowledged_upload_survives_the_vmms_death(host, launch):
    machine = await launch()
    content = os.urandom(2**20)
    await Guest(machine.agent).write("new/file", content)
    os.kill(machine.pid, signal.SIGKILL)
    await machine.ended
    booted = await host.boot_disk_of(machine, "again")
    try:
        assert await Guest(booted.agent).read("new/file") == content
    finally:
        await booted.destroy()


async def test_each_change_is_flushed_before_its_answer_and_a_folder_only_once(launch):
    guest = Guest((await launch()).agent)
    await guest.sh(SET_UP)
    for call, sent, check in CHANGES:
        before = await flushes(guest)
        await guest.ask(call, pieces(*sent))
        assert 0 < await flushes(guest) - before < 20, call
        await guest.sh(check)


async def test_a_flush_that_waits_holds_up_no_command(launch):
    guest = Guest((await launch()).agent)
    await guest.sh("touch linked; ln linked link")

    async def freezing():
        yield b"new"
        await guest.until("[ -s .sandlot-upload-* ]")
        await guest.sh("fsfreeze -f /", user="root")

    writing = asyncio.create_task(guest.ask(calls.WriteFile(b"linked"), freezing()))
    await guest.until("ps -o stat= --ppid 1 | grep D")
    assert not writing.done()
    await guest.sh("fsfreeze -u /", user="root")
    await writing
    assert await guest.read("link") == b"new"
