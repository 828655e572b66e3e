"""Each reader of tar, on archives that are cut, damaged, oversized or merely unusual."""

import gzip
import io
import subprocess
import tarfile
from tarfile import DIRTYPE, LNKTYPE, REGTYPE, SYMTYPE

import pytest

from sandlot import ProtocolError, _archives
from sandlot_api.sandbox_client import archives
from sandlot_cli.errors import CliError
from sandlot_cli.stack.host import firecracker_release
from sandlot_shared.domain.errors import Failed, RequestError
from sandlot_shared.runtime import tar
from sandlot_worker.builds import context_index
from sandlot_worker.builds.context import Context
from sandlot_worker.builds.plan import Copy
from tests.templates.images import tar_of
from tests.unit.archives.samples import (
    DAMAGED,
    END,
    UNENDED,
    WHOLE,
    chunked,
    header,
    many_entries,
)


async def by_the_api(archive, folder):
    return [piece async for piece in archives.unpack(chunked(archive))]


async def by_the_sdk(archive, folder):
    _archives.unpack(io.BytesIO(archive), folder)


async def as_a_context(archive, folder):
    (folder / "context").write_bytes(archive)
    context_index.read(folder / "context")


async def as_a_release(archive, folder):
    (folder / "release.tgz").write_bytes(gzip.compress(archive))
    firecracker_release._unpack(folder / "release.tgz", "r", folder)


READERS = {
    by_the_api: RequestError,
    by_the_sdk: ProtocolError,
    as_a_context: tarfile.ReadError,
    as_a_release: CliError,
}


@pytest.mark.parametrize("read", READERS)
async def test_every_reader_refuses_a_damaged_archive(read, tmp_path):
    await read(WHOLE, tmp_path)
    accepted = []
    for name, archive in DAMAGED.items():
        try:
            await read(archive, tmp_path)
        except READERS[read]:
            continue
        accepted.append(name)
    assert not accepted


@pytest.mark.parametrize("read", READERS)
async def test_an_archive_that_is_cut_between_two_files_is_refused(read, tmp_path):
    with pytest.raises(READERS[read], match="cut off"):
        await read(UNENDED, tmp_path)


def listed(archive, **limits):
    members = tar.members(io.BytesIO(archive), **{"max_members": 100} | limits)
    return [(info.name, info.linkname, content and content.read()) for info, content, _ in members]


def test_no_cut_before_the_end_marker_passes():
    archive = header("long" * 50, size=3) + b"abc".ljust(512, b"\0") + header("last") + END
    for length in range(len(archive) - 512):
        with pytest.raises(tarfile.ReadError):
            listed(archive[:length])
    assert len(listed(archive[:-512])) == 2


@pytest.mark.parametrize(
    "options",
    [
        ["--format=gnu"],
        ["--format=gnu", "--sparse"],
        ["--format=pax", "--pax-option=comment=global"],
        *(["--format=pax", f"--sparse-version={each}"] for each in ("0.0", "0.1", "1.0")),
    ],
    ids=" ".join,
)
def test_what_gnu_tar_writes_is_read_whole(options, tmp_path):
    long = "ü" * 100
    with (tmp_path / "holes").open("wb") as file:
        for offset in range(0, 30 * 2**16, 2**16):
            file.seek(offset)
            file.write(b"data")
        file.truncate(2**21 + 1)
    (tmp_path / long).write_text("text")
    (tmp_path / "link").symlink_to(long)
    archive = subprocess.check_output(["tar", "-c", *options, "holes", long, "link"], cwd=tmp_path)
    holes = (tmp_path / "holes").read_bytes()
    assert listed(archive) == [("holes", "", holes), (long, "", b"text"), ("link", long, None)]
    unread = [each.info.name for each in tar.members(io.BytesIO(archive), max_members=3)]
    assert unread == ["holes", long, "link"]
    tar.precheck(io.BytesIO(archive), max_members=3, max_bytes=2 * len(holes))
    with pytest.raises(tar.TooLarge, match="more than 1 MiB"):
        listed(archive, max_bytes=2**20)


@pytest.mark.parametrize("read", [tar.precheck, lambda *a, **k: list(tar.members(*a, **k))])
def test_the_limits_are_exact_and_need_no_more_than_a_header(read):
    archive = tar_of(("d", DIRTYPE, ""), ("x" * 200, REGTYPE, b"12"), ("l", SYMTYPE, "d"))
    read(io.BytesIO(archive), max_members=3, max_bytes=2)
    with pytest.raises(tar.TooLarge, match="more than 2 entries"):
        read(io.BytesIO(archive), max_members=2, max_bytes=2)
    with pytest.raises(tar.TooLarge, match="more than 1024 MiB"):
        read(io.BytesIO(header("huge", size=2**30 + 1)), max_members=3, max_bytes=2**30)


def test_headers_that_each_pass_have_a_limit_together():
    entry = header("x", pax_headers={"comment": "x" * 500_000})
    assert len(listed(entry * 2 + END)) == 2
    with pytest.raises(tar.TooLarge, match="together"):
        listed(entry * 3 + END)


def test_a_context_of_too_many_entries_is_refused_before_any_is_parsed(tmp_path, monkeypatch):
    (path := tmp_path / "context").write_bytes(many_entries(tar.MAX_CONTEXT_MEMBERS + 1))
    monkeypatch.delattr(tar, "members")
    with pytest.raises(tar.TooLarge, match="more than 200000 entries"):
        context_index.read(path)
    path.unlink()


def test_a_copy_finds_its_sources_in_the_archives_order_and_cannot_match_without_end(tmp_path):
    files = [(name, REGTYPE, name.encode()) for name in ("src/z", "src/a", "src2/b", "sr", "t")]
    (path := tmp_path / "context").write_bytes(tar_of(*files, ("src/l", LNKTYPE, "t")))
    context = Context(path, context_index.read(path))

    def copied(*sources):
        chosen = context.chosen(Copy(list(sources), "/to/", "", None), into_folder=True)
        return [getattr(piece, "name", piece) for piece in context.pieces(chosen, None, (0, 0))]

    assert copied("src") == [b"to/z", b"src/z", b"to/a", b"src/a", b"to/l", b"t"]
    assert copied("s*/[ab]", "/t") == [b"to/a", b"src/a", b"to/b", b"src2/b", b"to/t", b"t"]
    with pytest.raises(Failed, match="too many files"):
        copied(*["."] * 40_000)
    context.close()
