"""What someone who can read the store learns of a suspended sandbox."""

from contextlib import suppress

from sandlot_snapshotter.manifest import zstd
from tests.snapshots.workspace import Workspace, empty_layer_cache, stored_files

SECRET = "a value that only its tenant may see"


def unpacked(data):
    """The bytes, and the content of every zstd frame in them."""
    yield data
    magic = b"\x28\xb5\x2f\xfd"
    at = data.find(magic)
    while at >= 0:
        with suppress(zstd.ZstdError):
            yield zstd.ZstdDecompressor().decompress(data[at:])
        at = data.find(magic, at + 1)


def readable(paths):
    """The files that give the secret away."""
    return [
        path
        for path in paths
        if any(SECRET.encode() in each for each in unpacked(path.read_bytes()))
    ]


def test_the_store_holds_nothing_readable_and_the_sandbox_still_wakes(api, stack):
    box = Workspace(api, env={"TOKEN": SECRET})
    api.output(box.id, 'echo "$TOKEN" | tee on-disk > /dev/shm/in-memory')
    box.do("suspend")
    paths = [path for path in stored_files(stack) if box.id in path.parts]
    assert len(paths) > 3
    assert not readable(paths)
    empty_layer_cache(stack, "ly*")
    assert api.output(box.id, "cat on-disk /dev/shm/in-memory").count(SECRET) == 2


def test_a_sandbox_inherits_the_encrypted_chunks_of_its_snapshot(api, stack):
    box = Workspace(api)
    api.output(box.id, "head -c 16M /dev/urandom > noise; sha256sum noise > sum; sync")
    snapshot = box.do("snapshots")
    empty_layer_cache(stack, "ly*")
    child = box.copy(api.create(snapshot_id=snapshot["snapshot_id"]))
    assert child.do("suspend")["stored_bytes"] < snapshot["stored_bytes"] / 2
    empty_layer_cache(stack, "ly*")
    assert api.output(child.id, "sha256sum -c sum") == "noise: OK"
