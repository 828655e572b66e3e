import tarfile

import pytest

from sandlot_worker.builds.context import Context
from tests.templates.images import tar_of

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
    Context(path).close()

    path.write_bytes(content)
    with pytest.raises(tarfile.ReadError, match="damaged"):
        Context(path)
