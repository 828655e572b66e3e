"""What a sandbox's history has cost."""

from collections.abc import Sequence
from datetime import datetime

from sandlot_shared import wire
from sandlot_shared.events import Event, SandboxStored
from sandlot_shared.lifecycle.evolution import evolve
from sandlot_shared.lifecycle.state import Sandbox


def add_usage(total: wire.Usage, history: Sequence[tuple[Event, datetime]]) -> None:
    """Adds what falls into the period of `total`."""
    sandbox, own_layers, counts = None, set[str](), False
    ends = [*(at for _, at in history[1:]), total.until]
    for (event, at), end in zip(history, ends, strict=True):
        sandbox = evolve(sandbox, event, at)
        if isinstance(event, SandboxStored):
            own_layers.add(event.layer.id)
        span_s = (min(end, total.until) - max(at, total.since)).total_seconds()
        if span_s <= 0:
            continue
        size, stored_bytes = sandbox.spec.size, _stored_bytes(sandbox, own_layers)
        total.storage_gib_seconds += span_s * stored_bytes / 2**30
        if sandbox.reserved_on:
            total.memory_gib_seconds += span_s * size.memory_mib / 1024
            total.vcpu_seconds += span_s * size.cpus * (sandbox.state != "paused")
        counts = counts or bool(stored_bytes or sandbox.reserved_on)
    total.sandboxes += counts


def _stored_bytes(sandbox: Sandbox, own_layers: set[str]) -> int:
    """Each layer shares most of its chunks with the one before."""
    layers = [*(snapshot.layer for snapshot in sandbox.snapshots), sandbox.layer]
    if not (held := list({e.id: e for e in layers if e and e.id in own_layers}.values())):
        return 0
    in_a_chain = held[0].whole_bytes + sum(each.stored_bytes for each in held[1:])
    return max(in_a_chain, *(each.whole_bytes for each in held))
