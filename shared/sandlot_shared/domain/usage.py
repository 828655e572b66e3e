"""Turns histories into spans of time, each with what was held in it.

A sandbox and the snapshots that were taken of it are metered together, because their layers share
chunks. A template is metered for its builds' VMs. A snapshot that no sandbox made, which is a copy
or a version built from a recipe, stands alone. So do a volume and a replica. A sandbox
that changes its region is metered in each for its stay there.
"""

import heapq
from collections.abc import Iterable, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.events import Event, Layer, VolumeLayer
from sandlot_shared.domain.replica import state as replica_state
from sandlot_shared.domain.replica.state import Replica
from sandlot_shared.domain.sandbox import evolution as sandbox_evolution
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.domain.template import state as template_state
from sandlot_shared.domain.template.orders import reservation_of
from sandlot_shared.domain.template.state import Template
from sandlot_shared.domain.volume import state as volume_state
from sandlot_shared.domain.volume.state import VolumeState

History = Sequence[tuple[Event, datetime]]


class Held(Struct, frozen=True):
    cpus: int = 0
    memory_mib: int = 0
    stored_bytes: int = 0


class Span(Struct, frozen=True):
    held: Held
    since: datetime
    until: datetime | None = None
    """None while it goes on."""


class Meter(Struct):
    """What must be remembered of one subject's past, so that only its new events are read."""

    sandbox: Sandbox | None = None
    template: Template | None = None
    volume: VolumeState | None = None
    replica: Replica | None = None
    made: set[str] = set()
    """The ids of the layers that the sandbox has stored itself."""
    kept: dict[str, Layer] = {}
    """The layers of its snapshots, oldest first, by snapshot id."""
    span: Span | None = None
    last_at: datetime | None = None

    @property
    def has_ended(self) -> bool:
        is_live = self.sandbox and (self.sandbox.state != "deleted" or self.sandbox.operations)
        has_volume = self.volume and not self.volume.is_deleted
        has_replica = self.replica and self.replica.original
        return not (is_live or has_volume or has_replica or self.template or self.kept)

    def advance(self, own: History, snapshots: Iterable[History]) -> list[Span]:
        """Takes the new events of the sandbox or the template, and those of each snapshot.

        Returns the spans that they end, and then the one that goes on, if anything is held.
        """
        changes = sorted((e for stream in snapshots for e in _storage_changes(stream)), key=_time)
        spans = []
        # A merge keeps a stream's events in their order, even where the hosts' clocks disagree.
        for event, at in heapq.merge(own, changes, key=_time):
            self._evolve(event, at)
            held, end = self._held(), max(at, self.last_at or at)
            if self.span and (self.span.held != held or at < end):
                if self.span.since < end:
                    spans.append(replace(self.span, until=end))
                self.span = None
            if self.span is None and held != Held():
                self.span = Span(held, at)
            self.last_at = at
        if self.sandbox:
            kept = [each.id for each in self.kept.values()]
            kept += [e.layer.id for layer in self.kept.values() for e in layer.volumes if e.layer]
            self.made &= {*self.sandbox.layer_uses, *kept}
        return [*spans, self.span] if self.span else spans

    def _evolve(self, event: Event, at: datetime) -> None:
        if isinstance(event, events.SnapshotCreated):
            self.kept[event.snapshot.id] = event.snapshot.layer
        elif isinstance(event, events.SnapshotDeleted):
            del self.kept[event.snapshot_id]
        elif self.volume or isinstance(event, events.VolumeCreated):
            self.volume = volume_state.evolve(self.volume, event, at)
        elif self.replica or isinstance(event, events.ReplicaUpdated):
            self.replica = replica_state.evolve(self.replica, event, at)
        elif self.template or isinstance(event, events.TemplateCreated):
            self.template = template_state.evolve(self.template, event, at)
        else:
            self.sandbox = sandbox_evolution.evolve(self.sandbox, event, at)
        if isinstance(
            event, events.SandboxStored | events.SandboxVolumeStored | events.SandboxArrived
        ):
            self.made.add(event.layer.id)

    def _held(self) -> Held:
        if self.volume:
            return Held(stored_bytes=_volume_bytes(self.volume))
        if self.replica:
            return Held(stored_bytes=_replica_bytes(self.replica))
        if self.template:
            build = reservation_of(self.template)
            return Held(build.size.cpus, build.size.memory_mib) if build else Held()
        if (sandbox := self.sandbox) is None:
            return Held(stored_bytes=sum(map(_with_volumes, self.kept.values())))
        layers = (*self.kept.values(), sandbox.layer)
        stored_bytes = _stored_bytes(each for each in layers if each and each.id in self.made)
        stored_bytes += self._earlier_versions_bytes(sandbox)
        if not sandbox.reserved_on:
            return Held(stored_bytes=stored_bytes)
        size = sandbox.spec.size
        return Held(0 if sandbox.state == "paused" else size.cpus, size.memory_mib, stored_bytes)

    def _earlier_versions_bytes(self, sandbox: Sandbox) -> int:
        """What its snapshots keep of its own commits, beyond what their volumes count."""
        total = 0
        for slot, mount in enumerate(sandbox.spec.volumes):
            saved = (e.volumes[slot].layer for e in self.kept.values() if slot < len(e.volumes))
            chain = [each for each in saved if each and each.id in self.made]
            if mount.is_copy and sandbox.state == "deleted":
                total += _stored_bytes(chain)
            elif chain and mount.layer:
                total += _stored_bytes([*chain, mount.layer]) - mount.layer.whole_bytes
        return total


def without_downtime(span: Span, restores: Iterable[tuple[datetime, datetime]]) -> list[Span]:
    """Takes the times of each backup and of its restore.

    A restore records the end of the backup's VMs at its own time, which may be weeks later. Those
    VMs count only up to the backup. Their stored bytes count throughout.
    """
    stored = Held(stored_bytes=span.held.stored_bytes)
    for backup_at, restored_at in restores:
        if span.held != stored and span.until and span.since < restored_at <= span.until:
            cut = max(span.since, backup_at)
            parts = replace(span, until=cut), Span(stored, cut, span.until)
            return [each for each in parts if each.since != each.until and each.held != Held()]
    return [span]


def _storage_changes(snapshot: History) -> History:
    """A snapshot's creation and its deletion. The deletion is never dated before the creation."""
    changes: list[tuple[Event, datetime]] = []
    for event, at in snapshot:
        if isinstance(event, events.SnapshotCreated | events.SnapshotDeleted):
            changes.append((event, max(at, changes[0][1]) if changes else at))
    return changes


def _stored_bytes(oldest_first: Iterable[Layer | VolumeLayer]) -> int:
    """Each layer shares most of its chunks with the one before, so only the oldest counts whole."""
    if not (layers := list({each.id: each for each in oldest_first}.values())):
        return 0
    in_a_chain = layers[0].whole_bytes + sum(each.stored_bytes for each in layers[1:])
    return max(in_a_chain, *(each.whole_bytes for each in layers))


def _volume_bytes(state: VolumeState) -> int:
    """Like a fork's disk, a sandbox's own copy counts only once it has stored something."""
    volume = state.volume
    if state.is_deleted or volume.layer is None or (volume.deleted_with and not volume.version):
        return 0
    return volume.layer.whole_bytes


def _replica_bytes(replica: Replica) -> int:
    return _with_volumes(replica.copy.layer) if replica.copy else 0


def _with_volumes(layer: Layer) -> int:
    return layer.whole_bytes + sum(each.layer.whole_bytes for each in layer.volumes if each.layer)


def _time(entry: tuple[Event, datetime]) -> datetime:
    return entry[1]
