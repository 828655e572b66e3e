"""Archives that are cheap to make, however much they hold."""

import gzip
import tarfile
from tarfile import REGTYPE

from tests.templates.images import tar_of

END = bytes(1024)
MIB = 1024**2


def header(name, format=tarfile.PAX_FORMAT, **fields):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    return member.tobuf(format)


def many_entries(count):
    return header("empty") * count + END


def gzipped_zeros(size_mib):
    """gzip streams that follow each other count as one."""
    return gzip.compress(bytes(16 * MIB)) * (size_mib // 16)


async def chunked(data, size=64 * 1024):
    for start in range(0, len(data), size):
        yield data[start : start + size]


# The names that a Firecracker release has, so that one archive serves every reader.
FIRST, SECOND = "release-r/firecracker-r", "release-r/jailer-r"
WHOLE = tar_of((FIRST, REGTYPE, b"1"), (SECOND, REGTYPE, b"2"), ("third", REGTYPE, b"3"))
THIRD = 4 * 512
UNENDED = WHOLE[:THIRD]
DAMAGED = {
    "cut in a header": WHOLE[: THIRD + 100],
    "cut in a file": WHOLE[: THIRD + 512],
    "cut after an extended header": UNENDED + header("x" * 200)[:-512],
    "changed header": WHOLE.replace(b"third", b"thirt"),
    "zeroed header": UNENDED + bytes(512) + WHOLE[THIRD + 512 :],
    "bad pax record": UNENDED + header("x" * 200).replace(b" path=", b" path ") + END,
    "huge pax header": UNENDED + header("x", pax_headers={"comment": "x" * 2**20}) + END,
    "huge long name": UNENDED + header("x" * 2**20, format=tarfile.GNU_FORMAT) + END,
    "endless extended headers": UNENDED + header("x" * 200)[:-512] * 1500 + header("x") + END,
    "negative size": UNENDED + header("x", pax_headers={"size": "-512"}) + END,
}
