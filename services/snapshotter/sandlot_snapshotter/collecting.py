"""Deletes what dead layers wrote and no live one names."""

from sandlot_shared.errors import Cause, Failed
from sandlot_snapshotter.archive import DAMAGE_MARK, MANIFEST, Archive, checked
from sandlot_snapshotter.concurrency import for_each


async def collect(
    archive: Archive, live: list[str], dead: list[str], stored: list[str]
) -> list[str]:
    """Returns the dead of which nothing is left. Deletes nothing if a live manifest is unreadable.

    A layer without a manifest yet can inherit only what its parent's names, and that is live too.
    """
    wanted: dict[str, set[str]] = {checked(layer_id): set() for layer_id in dead}
    for layer_id in live:
        wanted.pop(layer_id, None)
        manifest = await archive.manifest(layer_id)
        if manifest is None and layer_id in stored:
            # A later collection took it, and its heirs, unknown here, may name the dead's chunks.
            raise Failed(Cause.SNAPSHOT_DAMAGED, f"the live layer {layer_id} has no manifest")
        for chunk in manifest.chunks() if manifest else ():
            if chunk.owner in wanted:
                wanted[chunk.owner] |= {chunk.digest, chunk.digest + DAMAGE_MARK}
    emptied = set()

    async def clear(layer_id: str) -> None:
        if await _clear(archive, layer_id, wanted[layer_id]):
            emptied.add(layer_id)

    await for_each(wanted, clear)
    return [layer_id for layer_id in wanted if layer_id in emptied]


async def _clear(archive: Archive, layer_id: str, keep: set[str]) -> bool:
    objects, folder = archive.objects, archive.folder(layer_id)
    names = set(await objects.sizes(folder))
    if MANIFEST in names:
        # First, so that no manifest ever names a chunk that has been collected.
        await objects.delete(archive.manifest_key(layer_id))
    await for_each((f"{folder}/{name}" for name in names - keep - {MANIFEST}), objects.delete)
    await objects.sweep(folder)
    return not (names & keep or await objects.sizes(folder))
