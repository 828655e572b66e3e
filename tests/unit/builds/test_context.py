import asyncio
import tarfile

import pytest

from sandlot_shared.domain.errors import Failed, RequestError
from sandlot_worker.builds import context_index
from sandlot_worker.builds.uploads import Uploads
from tests.templates.images import tar_of
from tests.unit.archives.samples import MIB, chunked

ARCHIVE = tar_of(("first", tarfile.REGTYPE, b"1"), ("second", tarfile.REGTYPE, b"2"))
SECOND_HEADER = 2 * tarfile.BLOCKSIZE


@pytest.mark.parametrize(
    "content",
    [ARCHIVE.replace(b"second", b"sec0nd"), ARCHIVE[: SECOND_HEADER + 100]],
    ids=["changed", "cut"],
)
def test_a_damaged_header_is_not_taken_for_the_end(tmp_path, content):
    path = tmp_path / "context.tar"
    path.write_bytes(ARCHIVE)
    assert len(context_index.read(path)) == 2

    path.write_bytes(content)
    with pytest.raises(tarfile.ReadError, match="damaged"):
        context_index.read(path)


async def test_a_build_fails_at_once_when_its_upload_is_refused(tmp_path):
    uploads = Uploads(tmp_path, require_space=lambda size_bytes: None)
    waiting = asyncio.create_task(uploads.wait_for("sandbox"))
    with pytest.raises(RequestError, match="over disk_mib"):
        await uploads.receive("sandbox", chunked(bytes(MIB + 1)), max_mib=1)
    with pytest.raises(Failed, match="over disk_mib"):
        await waiting
    assert not list(tmp_path.iterdir())
