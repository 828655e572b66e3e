"""Checks requests about volumes, and the mounts of a sandbox."""

import posixpath
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from sandlot_api.http.caller import Caller
from sandlot_api.http.inputs import invalid
from sandlot_api.usecases.operations import Intent, new_operation_id
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.events import Layer, Mount, Spec, Volume
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.domain.sandbox.capacity import reserved_size
from sandlot_shared.domain.sandbox.volumes import inherited
from sandlot_shared.domain.volume import commands
from sandlot_shared.domain.volume.state import mount_of
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.projections import volumes
from sandlot_shared.store.statements import Statement

# The guest needs what is in these, so no volume may hide one.
_SYSTEM_FOLDERS = (
    *("/", "/bin", "/etc", "/lib", "/lib64", "/run", "/sbin", "/var"),
    *("/usr", "/usr/bin", "/usr/lib", "/usr/sbin"),
)
_SYSTEM_TREES = ("/dev", "/proc", "/sys", "/run/sandlot", "/etc/sandlot", "/lib/modules")


class Mounts(NamedTuple):
    volumes: tuple[Mount, ...]
    guards: list[Statement]


async def create(caller: Caller, body: wire.CreateVolume) -> Intent:
    source, size_mib = None, body.size_mib or wire.DEFAULT_VOLUME_MIB
    if body.source:
        source = (await volumes.resolve(caller.store, caller.tenant_id, body.source)).volume
        size_mib = body.size_mib or source.size_mib
        if size_mib < source.size_mib:
            raise invalid("size_mib", f"must be at least that of {source.name}, {source.size_mib}")
    volume = Volume(
        id=new_id(Kind.VOLUME, caller.store.region),
        tenant_id=caller.tenant_id,
        name=body.name,
        size_mib=size_mib,
        layer=source.layer if source else None,
        source_id=source.id if source else None,
    )
    guards = [volumes.quota_guard(caller.tenant_id, size_mib)]
    guards += volumes.borrow(source) if source else []
    command = commands.Create(volume, new_operation_id(caller), telemetry.traceparent())
    return Intent(volume.id, command, is_new=True, guards=guards)


async def request(
    caller: Caller, reference: str, kind: type[commands.Commit] | type[commands.Delete]
) -> Intent:
    found = await volumes.resolve(caller.store, caller.tenant_id, reference)
    return Intent(found.id, kind(new_operation_id(caller), telemetry.traceparent()), loaded=found)


async def mounts_for(caller: Caller, body: wire.CreateSandbox, origin: Layer | None) -> Mounts:
    """A snapshot's mounts come first, since its memory has them on the first drives."""
    paths = [_checked_path(each.path) for each in body.volumes]
    mounts, guards = list(inherited(origin)) if origin else [], []
    if not body.memory:
        mounts = [each for each in mounts if each.path not in paths]
    for wanted, path in zip(body.volumes, paths, strict=True):
        volume = (await volumes.resolve(caller.store, caller.tenant_id, wanted.name)).volume
        mount = mount_of(volume, path, wanted.read_only)
        _check_beside(mount, mounts)
        mounts.append(mount)
        guards += volumes.borrow(volume)
    if len(mounts) > wire.MAX_MOUNTS:
        why = f"a sandbox can mount {wire.MAX_MOUNTS}, and those of its snapshot count"
        raise invalid("volumes", why)
    return Mounts(tuple(mounts), guards + room_for_copies(caller, (e for e in mounts if e.is_copy)))


async def require_fit(caller: Caller, spec: Spec) -> None:
    if not spec.volumes:
        return
    try:
        await caller.backend.worker_cache.require_fit(reserved_size(spec))
    except RequestError as error:
        why = f"volumes: writable ones count as disk on the sandbox's worker, and {error.message}"
        raise RequestError(error.code, why) from None


def room_for_copies(caller: Caller, mounts: Iterable[Mount], count: int = 1) -> list[Statement]:
    """The guard for a request that makes `count` copies of each writable one of these."""
    size_mib = sum(each.size_mib for each in mounts if not each.read_only)
    return [volumes.quota_guard(caller.tenant_id, size_mib * count)] if size_mib else []


def check_rollback(sandbox: Sandbox, origin: Layer) -> None:
    own = sandbox.spec.volumes[: len(origin.volumes)]
    if [each.shape for each in own] != [each.shape for each in origin.volumes]:
        why = "had other volumes mounted; keep_volumes: true boots its disk with this sandbox's"
        raise invalid("snapshot_id", why)


def _checked_path(path: str) -> str:
    if not path.startswith("/") or ".." in path.split("/") or not path.isprintable():
        why = f"the path {path!r} must be absolute, and have no `..` and no control character"
        raise invalid("volumes", why)
    path = posixpath.normpath("/" + path.lstrip("/"))
    if any(len(part.encode()) > 255 for part in path.split("/")):
        raise invalid("volumes", "a name in a path can have 255 bytes")
    if path in _SYSTEM_FOLDERS or any(_is_within(path, each) for each in _SYSTEM_TREES):
        raise invalid("volumes", f"the sandbox's system needs {path}; choose another path")
    return path


def _check_beside(mount: Mount, others: Iterable[Mount]) -> None:
    for other in others:
        if other.volume_id == mount.volume_id and not other.is_copy:
            raise invalid("volumes", f"{mount.name} is mounted twice")
        if _is_within(mount.path, other.path) or _is_within(other.path, mount.path):
            why = f"{mount.name} at {mount.path} overlaps {other.name} at {other.path}"
            hint = "; with memory: false, it can take the place of a snapshot's volume"
            raise invalid("volumes", why + hint * other.is_copy)


def _is_within(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)
