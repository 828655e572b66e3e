"""What becomes of an image's layers, as Linux reads the disk, and who gets to parse them."""

import asyncio
import gzip
import os
import re
import stat
import struct
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from tarfile import BLKTYPE, CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, REGTYPE, SYMTYPE, ReadError

import pytest

from sandlot_shared.domain.errors import Failed
from sandlot_shared.domain.images import parse_image
from sandlot_worker.builds import unpacker
from sandlot_worker.builds.confinement import Call, run_confined
from sandlot_worker.builds.ext4 import Ext4, Ext4Error
from sandlot_worker.builds.puller import Puller
from sandlot_worker.microvm.architectures import host_architecture
from tests.templates.conftest import push
from tests.templates.images import save_image, tar_of
from tests.unit.archives.samples import DAMAGED, SECOND, UNENDED

NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
# The owner, the user 7, the group, the mask and the others.
ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHi", *each)
    for each in ((1, 7, -1), (2, 6, 7), (4, 5, -1), (16, 7, -1), (32, 5, -1))
)
ODD_NAME = 'a "b"\nü\udcff'
SPARSE = b"start" + bytes(3 * 2**20) + b"middle" + bytes(2 * 2**20)
SECRET = b"a password that a later layer removes"


def xattrs(values):
    decoded = {name: value.decode(errors="surrogateescape") for name, value in values.items()}
    return {"pax_headers": {f"SCHILY.xattr.{name}": value for name, value in decoded.items()}}


LOWER = tar_of(
    ("./", DIRTYPE, "", {"mode": 0o700}),
    ("home/app", DIRTYPE, "", {"uid": 1000660000, "gid": 2**32 - 2, "mode": 0o2770, "mtime": 99}),
    ("home/app/closed", REGTYPE, b"kept", {"mode": 0, "pax_headers": {"mtime": "1.123456789"}}),
    ("home/app/late", REGTYPE, b"", {"mtime": 2**32 + 5}),
    ("sudo", REGTYPE, b"x", {"mode": 0o4711, "uid": 70000}),
    ("ping", REGTYPE, b"x", xattrs({"security.capability": NET_RAW, "com.apple.x": b"1"})),
    ("noted", REGTYPE, b"", xattrs({"user.a": b"\0\n\xff", "trusted.b": b"b" * 2000})),
    ("shared", DIRTYPE, "", {"mode": 0o775} | xattrs({"system.posix_acl_access": ACL})),
    ("first", REGTYPE, b"linked"),
    ("second", LNKTYPE, "first"),
    ("third", LNKTYPE, "./first"),
    ("pipe", FIFOTYPE, ""),
    ("jail/null", CHRTYPE, "", {"devmajor": 1, "devminor": 3}),
    ("jail/disk", BLKTYPE, "", {"devmajor": 259, "devminor": 70000}),
    ("run/postgresql", DIRTYPE, "", {"uid": 70}),
    (ODD_NAME, REGTYPE, b"odd"),
    ("sparse", REGTYPE, SPARSE),
    ("far", SYMTYPE, "/" + "./" * 50 + "home/../run", {"uid": 5}),
    ("etc/resolv.conf", SYMTYPE, "/run/systemd/resolv.conf"),
    *((f"many/{number:0100}", REGTYPE, b"1") for number in range(300)),
    ("gone/deep/file", REGTYPE, SECRET, xattrs({"user.large": b"x" * 2000})),
    ("gone/link", LNKTYPE, "first"),
    ("opaque/old", REGTYPE, b""),
    ("opaque/both/old", REGTYPE, b""),
    ("was-a-folder/file", REGTYPE, b""),
    ("was-a-file", REGTYPE, b""),
)
UPPER = tar_of(
    ("home/app/more", REGTYPE, b""),
    ("far/through-a-link", REGTYPE, b""),
    (".wh.gone", REGTYPE, b""),
    ("opaque/both/new", REGTYPE, b""),
    ("opaque/.wh..wh..opq", REGTYPE, b""),
    ("opaque/new", REGTYPE, b""),
    ("own", REGTYPE, b""),
    (".wh.own", REGTYPE, b""),
    ("first", REGTYPE, b"replaced"),
    ("was-a-folder", REGTYPE, b"file"),
    ("was-a-file", DIRTYPE, ""),
)


@pytest.fixture
def puller(tmp_path, registry):
    return Puller(tmp_path, host_architecture().debian_name, [registry], lambda: None)


@contextmanager
def mounted(disk):
    (root := disk.with_name("mounted")).mkdir()
    subprocess.run(["mount", "-o", "loop,ro", disk, root], check=True)
    try:
        yield root
    finally:
        subprocess.run(["umount", root], check=True)


def apply_here(disk, layer):
    """Without the jail and without e2fsck, which would repair what the unpacker got wrong."""
    if not disk.exists():
        subprocess.run(["mkfs.ext4", "-q", "-b4096", "-I256", disk, "32M"], check=True)
    disk.with_name("layer").write_bytes(layer)
    opened = Ext4(str(disk))
    try:
        with disk.with_name("layer").open("rb") as file:
            unpacker._apply(opened, file, 2**30)
    finally:
        opened.close()


async def test_an_images_files_are_as_in_a_container(puller, tmp_path):
    archive, disk = save_image(tmp_path / "image.tar", LOWER, UPPER), tmp_path / "disk"
    await puller.disk_of_archive(archive, disk, 32)
    assert SECRET not in disk.read_bytes()
    with mounted(disk) as root:

        def facts(name, *fields):
            return tuple(getattr((root / name).lstat(), f"st_{each}") for each in fields)

        assert facts(".", "mode", "uid") == (0o40755, 0)
        assert facts("home/app", "mode", "uid", "gid") == (0o42770, 1000660000, 2**32 - 2)
        assert facts("home/app", "mtime") == (99,)
        assert facts("home/app/closed", "mode", "mtime_ns") == (stat.S_IFREG, 1_123_456_789)
        assert facts("home/app/late", "mtime") == (2**32 + 5,)
        assert facts("sudo", "mode", "uid") == (0o104711, 70000)
        assert os.listxattr(root / "ping") == ["security.capability"]
        assert os.getxattr(root / "ping", "security.capability") == NET_RAW
        assert os.getxattr(root / "noted", "user.a") == b"\0\n\xff"
        assert os.getxattr(root / "noted", "trusted.b") == b"b" * 2000
        assert os.getxattr(root / "shared", "system.posix_acl_access") == ACL
        assert facts("second", "ino", "nlink") == (*facts("third", "ino"), 2)
        assert facts("pipe", "mode") == (stat.S_IFIFO | 0o755,)
        assert facts("jail/null", "mode", "rdev") == (stat.S_IFCHR | 0o755, os.makedev(1, 3))
        assert facts("jail/disk", "mode", "rdev") == (stat.S_IFBLK | 0o755, os.makedev(259, 70000))
        assert facts("far", "uid") + facts("run/postgresql", "uid") == (5, 70)
        assert facts("tmp", "mode") + facts("was-a-file", "mode") == (0o41777, 0o40755)
        contents = {"first": b"replaced", "third": b"linked", ODD_NAME: b"odd", "sparse": SPARSE}
        contents |= {"was-a-folder": b"file", "own": b"", "run/through-a-link": b""}
        assert {name: (root / name).read_bytes() for name in contents} == contents
        assert (root / "etc/resolv.conf").read_text().startswith("nameserver ")
        assert len(os.listdir(root / "many")) == 300
        opaque = sorted(str(each.relative_to(root)) for each in root.glob("opaque/**/*"))
        assert opaque == ["opaque/both", "opaque/both/new", "opaque/new"]
        assert not {"gone", "lost+found", ".wh.gone"} & set(os.listdir(root))


def test_the_unpacker_leaves_nothing_to_repair(tmp_path):
    for layer in (LOWER, LOWER, gzip.compress(UPPER), tar_of((".wh.many", REGTYPE, b""))):
        apply_here(tmp_path / "disk", layer)
        subprocess.run(["e2fsck", "-fn", tmp_path / "disk"], check=True)


async def test_layers_go_onto_a_disk_that_grows_for_them(puller, tmp_path):
    await puller.empty_disk(disk := tmp_path / "disk", 16)
    archive = tar_of(("large", REGTYPE, b"x" * 15 * 2**20))
    (layer := tmp_path / "layer").write_bytes(unpacker.zstd.compress(archive))
    await puller.add_layers(disk, 64, [layer])
    with mounted(disk) as root:
        assert (root / "large").read_bytes() == b"x" * 15 * 2**20
    await puller.empty_disk(small := tmp_path / "small", 16)
    with pytest.raises(Failed, match="give a larger disk_mib"):
        await puller.add_layers(small, 16, [layer])


def test_a_damaged_layer_is_refused(tmp_path):
    odd = {
        "link to nothing": tar_of(("a", LNKTYPE, "b")),
        "link to a folder": tar_of(("c", DIRTYPE, ""), ("d", LNKTYPE, "c")),
        "loop": tar_of(("e", SYMTYPE, "e"), ("e/f", REGTYPE, b"")),
        "under a file": tar_of(("g", REGTYPE, b""), ("g/h", REGTYPE, b"")),
        "long name": tar_of(("i" * 256, REGTYPE, b"")),
        "owner": tar_of(("j", REGTYPE, b"", {"uid": 2**32})),
    }
    accepted = []
    for name, archive in (DAMAGED | odd).items():
        with suppress(Ext4Error, ReadError):
            apply_here(tmp_path / "disk", archive)
            accepted.append(name)
    assert not accepted


@pytest.mark.parametrize("layer", [UNENDED, UNENDED[:-511]], ids=["padded", "unpadded"])
def test_a_layer_needs_no_end_marker_as_in_docker(layer, tmp_path):
    apply_here(tmp_path / "disk", layer)
    with mounted(tmp_path / "disk") as root:
        assert (root / SECOND).read_bytes() == b"2"


def descendants(pid):
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield child
                yield from descendants(child)


async def test_no_process_with_an_image_in_reach_is_root(puller, registry, tmp_path):
    """Looks at the processes while they work. They are root only until they enter the jail."""
    slow = tar_of(*((f"{number // 100}/{number}", REGTYPE, b"1") for number in range(3000)))
    name = parse_image(push(save_image(tmp_path / "image.tar", slow), f"{registry}/watched"))
    others, seen = set(descendants("self")), {}
    pull = asyncio.create_task(puller.disk_of_image(name, "me:hush", tmp_path / "disk", 64))
    while not pull.done():
        for pid in set(descendants("self")) - others:
            with suppress(OSError):
                process = Path("/proc", pid)
                opened = [os.readlink(each) for each in process.glob("fd/*")]
                status = dict(re.findall(r"(\w+):\s+(.*)", (process / "status").read_text()))
                if status["Name"] == "skopeo" or any("blobs" in each for each in opened):
                    assert min(map(int, f"{status['Uid']} {status['Gid']}".split())) >= 0x7000_0000
                    assert (int(status["CapPrm"], 16), status["NoNewPrivs"]) == (0, "1")
                    files = set(os.listdir(process / "root"))
                    assert not files & {"var", "tmp", "home", "root", "run"}
                    assert b"hush" not in (process / "cmdline").read_bytes()
                    seen[status["Name"] == "skopeo"] = pid
        await asyncio.sleep(0.002)
    await pull
    assert len(seen) == 2 and (tmp_path / "disk").stat().st_uid == 0


async def test_a_confined_process_reaches_only_what_it_was_given(tmp_path, registry):
    (given := tmp_path / "given").write_text("given\n")
    (made := tmp_path / "made").touch()
    script = f"""
        cat /given; echo made > /made
        for attempt in 'ls {tmp_path}' 'echo >> /given' 'rm /made' 'touch /usr/new' \
            'ls /proc/{os.getpid()}' 'echo > /dev/tcp/{registry.replace(":", "/")}'
        do (eval "$attempt") && echo "could $attempt"; done; true
    """
    call = Call(
        "os:execv", ("/bin/bash", ["bash", "-c", script]), {"/given": given}, {"/made": made}
    )
    assert await run_confined(call, tmp_path, lambda: None) == b"given\n"
    assert made.read_text() == "made\n" and sorted(tmp_path.iterdir()) == [given, made]
