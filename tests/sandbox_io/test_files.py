import hashlib
import io
import os
import stat
import tarfile

import pytest

from sandlot import (
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
    ProtocolError,
    _archives,
)
from tests.api_fixtures import refused
from tests.support import count

NAMES = ["a b", "-x", "new\nline", "ü?&=+%41#", os.fsdecode(b"\xff\xfe"), "x" * 255]


def tar_of(*members, end=True):
    """Each is a name, a type, and a file's content or a link's target."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, kind, content in members:
            member = tarfile.TarInfo(name)
            member.type, member.mode = kind, 0o4755
            if kind == tarfile.REGTYPE:
                member.size = len(content)
            else:
                member.linkname = content
            archive.addfile(member, io.BytesIO(content) if member.size else None)
        unended = buffer.getvalue()
    return buffer.getvalue() if end else unended


def facts_of(root):
    def facts(path):
        status = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        return status.st_mode, int(status.st_mtime), path.is_file() and path.read_bytes()

    return {path.relative_to(root): facts(path) for path in root.rglob("*")}


def test_every_call_takes_any_name(box, folder):
    for name in NAMES:
        box.files.write(f"{folder}/{name}", name.encode(errors="surrogateescape"))
    listed = box.files.list(folder)
    assert sorted(each.name for each in listed) == sorted(NAMES)
    for each in listed:
        assert os.fsdecode(box.files.read(each.path)) == each.name
        assert box.files.chmod(each.path, 0o640).mode == 0o640
        moved = box.files.move(each.path, f"{folder}/new/{each.name}")
        assert box.files.stat(moved.path).name == each.name
        box.files.remove(moved.path)
    assert [each.name for each in box.files.list(folder, depth=5)] == ["new"]


def test_folders_are_listed_in_pages_and_removed_without_following_links(box, folder, api):
    box.run(
        "mkdir -p a/b kept; touch a/b/c kept/file; ln -s ../kept a/link", cwd=folder, check=True
    )
    found, cursor = [], {}
    while cursor is not None:
        query = {"path": folder, "depth": 3, "limit": 2, **cursor}
        page = api.get(f"/v1/sandboxes/{box.id}/files/list", params=query).json()
        found += [(each["path"][len(folder) + 1 :], each["type"]) for each in page["items"]]
        cursor = page["next_cursor"] and {"cursor": page["next_cursor"]}
    assert found == [
        *(("a", "folder"), ("a/b", "folder"), ("a/b/c", "file"), ("a/link", "symlink")),
        *(("kept", "folder"), ("kept/file", "file")),
    ]
    assert box.files.stat(f"{folder}/a/link").target == "../kept"
    with pytest.raises(InvalidRequestError, match="directory"):
        box.files.remove(f"{folder}/a")
    box.files.remove(f"{folder}/a", recursive=True)
    assert [each.name for each in box.files.list(folder, depth=9)] == ["kept", "file"]


def test_refusals_name_the_path(box):
    for error, call in (
        (NotFoundError, lambda: box.files.stat("/absent")),
        (NotFoundError, lambda: box.files.list("/absent")),
        (NotFoundError, lambda: box.files.move("/absent", "new")),
        (NotFoundError, lambda: box.files.remove("/absent", recursive=True)),
        (NotFoundError, lambda: box.files.watch("/absent").__enter__()),
        (PermissionDeniedError, lambda: box.files.mkdir("/absent")),
        (PermissionDeniedError, lambda: box.files.list("/root")),
        (PermissionDeniedError, lambda: box.files.chmod("/root", 0o777)),
        (InvalidRequestError, lambda: box.files.remove("/", recursive=True, user="root")),
    ):
        with pytest.raises(error, match=r"/absent|/root|^/ "):
            call()


def test_a_folder_keeps_modes_times_and_links_both_ways(box, folder, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    (source / "locked/deep").mkdir(parents=True)
    (source / "empty").mkdir(0o700)
    for number, name in enumerate([*NAMES, *map(str, range(300))]):
        (source / "locked" / name).write_bytes(os.urandom(number * 7))
    (source / "big").write_bytes(os.urandom(2**20 + 1))
    (source / "big").chmod(0o751)
    os.utime(source / "big", (0, 10**9))
    os.link(source / "big", source / "twin")
    (source / "absolute").symlink_to("/etc/passwd")
    (source / "broken").symlink_to("nowhere")
    (source / "locked").chmod(0o555)
    seen = []
    box.files.upload_folder(source, folder, on_progress=seen.append)
    assert seen[-1].done_bytes == seen[-1].total_bytes > 2**20
    box.files.download_folder(folder, copy)
    assert facts_of(copy) == facts_of(source)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (tar_of(("../out", tarfile.REGTYPE, b"x")), "leads out"),
        (tar_of(("link", tarfile.LNKTYPE, "../../.bashrc")), "leads out"),
        (tar_of(("device", tarfile.CHRTYPE, "")), "device"),
        (tar_of(("kept", tarfile.REGTYPE, b"n" * 900_000))[:800_000], "not a whole"),
        (tar_of(("other", tarfile.REGTYPE, b"n"), end=False), "not a whole"),
        (tar_of(("x" * 2_000_000, tarfile.REGTYPE, b"")), "too large"),
        (b"\x1f\x8b" + bytes(range(256)) * 9, "uncompressed"),
        (b"", "not a whole"),
    ],
    ids=range(8),
)
def test_a_bad_archive_is_refused_and_replaces_no_file(box, folder, api, body, complaint):
    box.files.write(f"{folder}/kept", "old")
    answer = api.put(f"/v1/sandboxes/{box.id}/archive", params={"path": folder}, content=body)
    refused(answer, 400, "invalid_request", complaint)
    assert box.run("ls -A; cat kept", cwd=folder).stdout == "kept\nold"


@pytest.mark.parametrize(
    "members",
    [
        [("../outside/file", tarfile.REGTYPE, b"x")],
        [("{outside}/file", tarfile.REGTYPE, b"x")],
        [("link", tarfile.SYMTYPE, "{outside}"), ("link/file", tarfile.REGTYPE, b"x")],
        [("link", tarfile.SYMTYPE, "../outside"), ("link", tarfile.DIRTYPE, "")],
        [("link", tarfile.SYMTYPE, "{outside}/file"), ("link", tarfile.REGTYPE, b"x")],
        [("link", tarfile.LNKTYPE, "{outside}/file"), ("link", tarfile.REGTYPE, b"x")],
        [("there/file", tarfile.REGTYPE, b"x")],
    ],
    ids=range(7),
)
def test_unpacking_a_download_never_writes_outside_its_destination(tmp_path, members):
    outside, destination = tmp_path / "outside", tmp_path / "destination"
    outside.mkdir(0o700), destination.mkdir()
    (outside / "file").write_text("mine")
    (destination / "there").symlink_to(outside)
    before = facts_of(tmp_path)

    def filled(value):
        return value.format(outside=outside) if isinstance(value, str) else value

    try:
        _archives.unpack(io.BytesIO(tar_of(*(map(filled, each) for each in members))), destination)
    except (ProtocolError, OSError):
        pass
    else:
        assert stat.S_IMODE((destination / "link").lstat().st_mode) == 0o755
    after = facts_of(tmp_path)
    assert all(after[path] == before[path] for path in after if path.parts[0] == "outside")


def test_a_watch_sees_changes_also_in_new_folders_and_ends_with_its_folder(box, folder):
    with box.files.watch(folder, recursive=True) as watch:
        changes = iter(watch)

        def after(script, *wanted):
            box.run(script, cwd=folder, check=True)
            left = set(wanted)
            while left:
                change = next(changes)
                left.discard(f"{change.kind} {change.path}")

        after("mkdir -p a/b; echo > a/b/c", "created a", "created a/b", "created a/b/c")
        after("mv a z", "moved_away a", "created z/b/c")
        after("echo >> z/b/c; chmod 600 z/b/c", "written z/b/c", "attributes_changed z/b/c")
        box.files.remove(folder, recursive=True)
        assert [each.path for each in changes if each.kind == "removed"] == ["z/b/c", "z/b", "z"]


@pytest.mark.soak
def test_a_large_file_round_trips(box, folder, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        for _ in range(count(32, 1024)):
            file.write(os.urandom(2**20))
    box.files.upload(tmp_path / "large", f"{folder}/large")
    box.files.download(f"{folder}/large", tmp_path / "back")
    box.files.remove(folder, recursive=True)
    with (tmp_path / "large").open("rb") as sent, (tmp_path / "back").open("rb") as back:
        assert (
            hashlib.file_digest(sent, "md5").digest() == hashlib.file_digest(back, "md5").digest()
        )


def test_a_closed_folder_ends_no_listing_and_no_watch(box, folder):
    box.run("mkdir closed; touch closed/hidden; chmod 0 closed; mkdir open{1..200}", cwd=folder)
    assert len(box.files.list(folder, depth=2)) == 201
    with box.files.watch(folder, recursive=True) as changes:
        box.run("touch open99/new", cwd=folder)
        assert next(iter(changes)).path == "open99/new"
