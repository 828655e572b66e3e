"""Garbage collection: deletes the chunks of dead layers that no live layer refers to."""

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_snapshotter.concurrency import for_each
from sandlot_snapshotter.manifest import ENCRYPTED_SUFFIX
from sandlot_snapshotter.object_store import ObjectStore
from sandlot_snapshotter.repository import DAMAGE_MARK, MANIFEST, Repository, checked_id


async def collect(
    repository: Repository, live: list[str], dead: list[str], stored: list[str]
) -> list[str]:
    """Returns the dead layers that are now empty. Deletes nothing if a live manifest is unreadable.

    A live layer that is still being stored has no manifest. That is safe, because it can inherit
    only chunks that its parent refers to, and its parent is live too.
    """
    wanted: dict[str, set[str]] = {checked_id(layer_id): set() for layer_id in dead}
    being_encrypted = set()
    for layer_id in live:
        wanted.pop(layer_id, None)
        index = await repository.index(layer_id)
        if index is None and layer_id in stored:
            # This order is stale: a later collection has deleted that layer. Its children, which
            # the order does not list, may still refer to chunks of the dead layers.
            raise Failed(Cause.SNAPSHOT_DAMAGED, f"the live layer {layer_id} has no manifest")
        if index is None:
            continue
        for owner in index.chunks.keys() & wanted.keys():
            names = index.chunks[owner]
            wanted[owner].update(names, (name + DAMAGE_MARK for name in names))
            if index.is_clear:
                being_encrypted.add(owner)
    emptied = set()

    async def clear(layer_id: str) -> None:
        if await _clear(repository, layer_id, wanted[layer_id], layer_id in being_encrypted):
            emptied.add(layer_id)

    await for_each(wanted, clear)
    return [layer_id for layer_id in wanted if layer_id in emptied]


async def erase_tenant(objects: ObjectStore, tenant_id: str) -> None:
    """Deletes all in the tenant's folder, including what the database has no record of."""
    await objects.delete_tree(f"tenants/{checked_id(tenant_id)}")


async def _clear(
    repository: Repository, layer_id: str, keep: set[str], is_being_encrypted: bool
) -> bool:
    objects, folder = repository.objects, repository.folder(layer_id)
    names = set(await objects.sizes(folder))
    if is_being_encrypted:
        # No manifest names these chunks yet, but the one that replaces a clear manifest will.
        keep = keep | {name for name in names if ENCRYPTED_SUFFIX in name}
    if MANIFEST in names:
        # Delete the manifest first, so that it never refers to a chunk that is gone.
        await objects.delete(repository.manifest_key(layer_id))
    await for_each((f"{folder}/{name}" for name in names - keep - {MANIFEST}), objects.delete)
    await objects.sweep(folder)
    return not (names & keep or await objects.sizes(folder))
