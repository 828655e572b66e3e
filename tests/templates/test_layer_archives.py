"""The unpacker of image layers, which needs root to give files their owners."""

import gzip
import subprocess
import sys
from contextlib import suppress

import pytest

from sandlot_worker.builds import unpacker
from tests.unit.archives.samples import (
    DAMAGED,
    SECOND,
    UNENDED,
    WHOLE,
)


async def as_a_layer(archive, folder):
    (folder / "layer").write_bytes(gzip.compress(archive))
    (folder / "root").mkdir(exist_ok=True)
    arguments = (folder / "root", str(2**30), "127.0.0.1", folder / "layer")
    command = [sys.executable, "-P", unpacker.__file__, *arguments]
    subprocess.run(command, check=True, capture_output=True)


async def test_a_damaged_layer_is_refused(tmp_path):
    await as_a_layer(WHOLE, tmp_path)
    accepted = []
    for name, archive in DAMAGED.items():
        with suppress(subprocess.CalledProcessError):
            await as_a_layer(archive, tmp_path)
            accepted.append(name)
    assert not accepted


@pytest.mark.parametrize("layer", [UNENDED, UNENDED[:-511]], ids=["padded", "unpadded"])
async def test_a_layer_needs_no_end_marker_as_in_docker(layer, tmp_path):
    await as_a_layer(layer, tmp_path)
    assert (tmp_path / "root" / SECOND).read_bytes() == b"2"
