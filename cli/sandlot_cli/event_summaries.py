"""Says in a few words what an event means."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from sandlot_cli.output import describe, duration, size
from sandlot_shared.protocol.wire import CloudEvent

Data = dict[str, Any]

# A filter may let requests through and never their ends.
_MAX_OPEN_OPERATIONS = 10_000
_SOURCES = {
    "warm_pool": "from a warm pool",
    "base_snapshot": "from a base snapshot",
    "snapshot": "from a snapshot",
    "boot": "by a boot",
}
_REASONS = {
    "call_inside": "by a call inside",
    "idle": "by its idle timer",
    "timeout": "by its deadline",
    "checkpoint": "as a checkpoint",
    "build": "for a build",
    "batch": "by a batch",
    "drain": "by a drain",
    "worker_lost": "after its worker was lost",
    "pressure": "since its host is short of memory",
    "ceiling": "by the operator's ceiling",
    "duplicate": "since another region has served the same create",
    "move": "for a move",
    "resize": "for a resize",
    "resize_failed": "after a failed resize",
    "rollback": "for a rollback",
}
_DONE = {
    "create": "created",
    "batch": "batch ended",
    "pause": "paused",
    "suspend": "suspended",
    "wake": "woken",
    "snapshot": "snapshot taken",
    "fork": "forked",
    "rollback": "rolled back",
    "resize": "resized",
    "network": "policy replaced",
    "move": "moved",
    "delete": "deleted",
    "delete_snapshot": "snapshot deleted",
    "copy": "copied",
    "build": "built",
    "create_volume": "volume created",
    "commit": "committed",
    "delete_volume": "volume deleted",
}


class Summarizer:
    """Takes events in order. It remembers requests, as an operation's end has no kind or length."""

    def __init__(self) -> None:
        self._requests: dict[str | None, CloudEvent] = {}

    def summarize(self, event: CloudEvent) -> str:
        # An event of an earlier or a later release may have other fields, or an unknown type.
        with suppress(KeyError):
            if event.type.startswith("operation."):
                return self._operation(event)
            summary = SUMMARIES[event.type]
            return summary(event.data) if callable(summary) else summary.format_map(event.data)
        return describe(event.data)

    def _operation(self, event: CloudEvent) -> str:
        data = event.data
        if event.type == "operation.requested":
            self._requests[event.operationid] = event
            if len(self._requests) > _MAX_OPEN_OPERATIONS:
                del self._requests[next(iter(self._requests))]
            reason = _REASONS.get(data.get("options", {}).get("reason"))
            return _join(f"{data['kind']} requested", reason, separator=" ")
        request = self._requests.get(event.operationid)
        kind = request.data["kind"] if request else event.operationid
        if event.type == "operation.started":
            return f"{kind} started"
        self._requests.pop(event.operationid, None)
        took = duration(event.time - request.time) if request else None
        if event.type == "operation.succeeded":
            done = _DONE.get(kind or "", f"{kind} succeeded")
            return _join(f"{done} in {took}" if took else done, *_result(data["result"]))
        ended = f"{kind} {event.type.removeprefix('operation.')}"
        return f"{ended} after {took}: {_failure(data)}" if took else f"{ended}: {_failure(data)}"


def _join(*parts: str | None, separator: str = ", ") -> str:
    return separator.join(filter(None, parts))


def _result(result: Data) -> list[str | None]:
    stored_bytes, children = result.get("stored_bytes"), result.get("sandbox_ids")
    errors, version = result.get("errors"), result.get("version")
    return [
        _SOURCES.get(result.get("source", "")),
        None if stored_bytes is None else f"{size(stored_bytes)} stored",
        f"version {version}" if isinstance(version, int) else version or result.get("snapshot_id"),
        *(f"kept {name}" for name in result.get("kept_volumes", ())),
        None if children is None else f"{len(children)} running",
        f"{len(errors)} failed: {errors[0]['message']}" if errors else None,
    ]


def _failure(data: Data) -> str:
    first_line, *more = data["failure"]["message"].splitlines() or [""]
    return f"{first_line}{' …' * bool(more)} ({data['failure']['cause']})"


def _arrived(data: Data) -> str:
    loss = data.get("loss")
    return _join(f"in {data['region']}, from {data['from_region']}", loss and loss["message"])


def _replica_updated(data: Data) -> str:
    original = data["original"]
    return (
        f"of {data['sandbox_id']}, {'in ' + original['region'] if original else 'no longer kept'}"
    )


def _requested(data: Data) -> str:
    spec = data["spec"]
    origin = f"a fork of {spec['parent_id']}" if spec.get("parent_id") else None
    origin = origin or f"from {spec.get('snapshot_id') or spec['template']}"
    shape = f"{spec['size']['cpus']} CPU, {spec['size']['memory_mib']} MiB"
    return _join(spec.get("name"), origin, shape, describe(spec.get("metadata")))


def _updated(data: Data) -> str:
    ports = describe(data.get("public_ports"))
    return _join("updated", describe(data["metadata"]), ports and f"public ports {ports}")


def _network(data: Data) -> str:
    policy = data["network"]
    lists = (f"{name} {describe(policy[name])}" for name in ("allow", "deny") if policy.get(name))
    return _join(f"network is {policy.get('mode') or 'none'}", *lists)


def _running(words: str) -> Callable[[Data], str]:
    return lambda data: _join(words, _SOURCES.get(data["source"]))


def _captured(data: Data) -> str:
    frozen = timedelta(milliseconds=data["capture"]["frozen_ms"])
    what = "saved" if data["capture"].get("memory", True) else "its disk alone saved"
    return f"{what} on its worker, frozen for {duration(frozen)}"


def _restored(data: Data) -> str:
    if data["snapshot_id"] is None or data["age_s"] is None:
        return "running again after its VM was lost"
    return (
        f"back at {data['snapshot_id']}, which was {duration(timedelta(seconds=data['age_s']))} old"
    )


def _snapshot(data: Data) -> str:
    snapshot = data["snapshot"]
    kind = {"checkpoint": "checkpoint", "template": "version"}.get(snapshot["kind"], "snapshot")
    return _join(kind, snapshot["id"], snapshot.get("name"), separator=" ")


def _template_changed(data: Data) -> str:
    if not data["tag"]:
        return f"pool size is {data['pool_size']}"
    if data.get("untags"):
        return f"tag {data['tag']} removed"
    return f"{data['snapshot_id']} tagged {data['tag']}"


def _exited(data: Data) -> str:
    code = data["exit_code"]
    how = {
        "exited": f"exited with {code}",
        "signaled": f"was ended by a signal, code {code}",
        "timed_out": "timed out",
        "out_of_memory": "ran out of memory",
        "sandbox_lost": "was lost with its sandbox",
    }
    return f"{data['command_id']} {how[data['outcome']]}"


def _transferred(data: Data) -> str:
    what = "a file" if data["kind"] == "file" else "an archive"
    if data["outcome"] == "succeeded":
        return f"{data['direction']}ed {what}, {size(data['size_bytes'])}"
    ended = f"{data['direction']} of {what} {data['outcome']} after {size(data['size_bytes'])}"
    return _join(ended, data["code"], separator=": ")


def _denied(data: Data) -> str:
    target = data["host"] if data["port"] is None else f"{data['host']}:{data['port']}"
    return f"denied {target}: {data['rule']}"


def _key_created(data: Data) -> str:
    return _join(f"key {data['key_id']} created", data["label"], describe(data["scopes"]))


SUMMARIES: dict[str, str | Callable[[Data], str]] = {
    "batch.requested": "batch {batch_id} requested",
    "sandbox.requested": _requested,
    "sandbox.placed": "placed on {worker_id}",
    "sandbox.unplaced": "waiting for another worker",
    "sandbox.created": _running("running"),
    "sandbox.updated": _updated,
    "sandbox.network_changed": _network,
    "sandbox.captured": _captured,
    "sandbox.stored": lambda data: f"{size(data['layer']['stored_bytes'])} stored",
    "sandbox.fetching": lambda data: (
        f"a worker is fetching {'a volume' if data.get('volume_layer_id') else 'the snapshot'}"
    ),
    "sandbox.fetched": "its worker has fetched it",
    "sandbox.volumes_captured": lambda data: _join(
        f"changed volumes saved: {len(data['layer_ids'])}",
        None if data.get("is_synced", True) else "without what the guest had not synced",
    ),
    "sandbox.volume_stored": lambda data: f"{size(data['layer']['stored_bytes'])} stored",
    "sandbox.volumes_changed": lambda data: _join(
        *(f"{each['name']} is at version {each['version']}" for each in data["volumes"])
    ),
    "sandbox.suspended": "suspended",
    "sandbox.rolled_back": _running("rolled back"),
    "sandbox.resized": lambda data: _join(
        *(
            f"{field} from {data['previous'][field]} to {value}"
            for field, value in data["size"].items()
            if value != data["previous"][field]
        )
    ),
    "sandbox.paused": "paused",
    "sandbox.held": lambda data: f"paused by its worker: {_failure(data)}",
    "sandbox.woken": _running("running again"),
    "sandbox.failed": lambda data: f"failed: {_failure(data)}",
    "sandbox.restored": _restored,
    "sandbox.recovered": "its worker is back, and nothing was lost",
    "sandbox.deleted": "deleted",
    "snapshot.requested": "copy {snapshot_id} requested",
    "snapshot.copying": "{worker_id} is copying it",
    "snapshot.created": _snapshot,
    "snapshot.deleted": "{snapshot_id} deleted",
    "template.created": "template {name} created",
    "template.version_added": lambda data: _join(
        f"version {data['snapshot_id']} added", describe(data["tags"])
    ),
    "template.changed": _template_changed,
    "template.version_removed": "version {snapshot_id} removed",
    "volume.created": "volume {volume[name]} created, {volume[size_mib]} MiB",
    "volume.leased": lambda data: f"{data['writer_name'] or data['writer_id']} writes to it",
    "volume.committed": lambda data: _join(
        f"version {data['number']} committed", "by a rollback" * data["reverts"], separator=" "
    ),
    "volume.released": lambda data: _join(
        f"{data['writer_id']} no longer writes to it",
        "and what it had not committed is lost" * data["is_lost"],
    ),
    "volume.deleted": "volume deleted",
    "build.placed": "building on {worker_id}",
    "build.unplaced": "its worker was lost, so it begins again",
    "build.fetching": "its worker is fetching the parent",
    "build.fetched": "its worker has the parent",
    "build.output": "{text}",
    "build.ready": "ready",
    "build.captured": _captured,
    "command.started": "{command_id} started {program}",
    "command.exited": _exited,
    "file.transferred": _transferred,
    "egress.allowed": "reached {host}:{port}",
    "egress.denied": _denied,
    "usage.sampled": "used {cpu_seconds:.1f} s of CPU",
    "activity.dropped": "{count} events were over the limit, and dropped",
    "key.created": _key_created,
    "key.revoked": "key {key_id} revoked",
    "secret.set": "secret {name} set",
    "secret.deleted": "secret {name} deleted",
    "link.created": "link {link_id} leads to port {port}",
    "link.revoked": "link {link_id} revoked",
    "create.duplicated": lambda data: (
        f"one create made {', '.join(data['sandbox_ids'])}, "
        f"and in {data['other_region']} also {', '.join(data['other_sandbox_ids'])}"
    ),
    "quota.changed": lambda data: _join(
        data["tenant_id"], f"quota is {describe(data['quota']) or 'unlimited'}", separator=": "
    ),
    "ceiling.changed": lambda data: _join(
        data["tenant_id"], f"ceiling is {describe(data['ceiling']) or 'lifted'}", separator=": "
    ),
    "confinement.changed": lambda data: _join(
        data["tenant_id"],
        f"may use {', '.join(data['regions'] or ['all regions'])}",
        separator=": ",
    ),
    "defaults.changed": lambda data: _join(
        data["tenant_id"], f"defaults are {describe(data['defaults'])}", separator=": "
    ),
    "webhook.set": "webhook {name} leads to {origin}",
    "webhook.replayed": "webhook {name} replayed",
    "webhook.disabled": "webhook {name} disabled: {reason}",
    "webhook.deleted": "webhook {name} deleted",
    "host_list.set": lambda data: f"@{data['name']} has {len(data['entries'])} entries",
    "host_list.deleted": "@{name} deleted",
    "worker.joined": "{worker_id} joined from {address}",
    "worker.lost": "{worker_id} is lost",
    "worker.returned": "{worker_id} is back",
    "worker.drain_started": "{worker_id} is draining",
    "worker.drain_ended": "{worker_id} takes sandboxes again",
    "worker.removed": "{worker_id} removed",
    "worker.revoked": "{worker_id} revoked",
    "tenant.created": "tenant {name} created, {tenant_id}",
    "tenant.stream_revoked": "the stream credentials of {tenant_id} revoked",
    "tenant.removal_started": "erasing tenant {name}",
    "tenant.removed": "tenant {name} erased",
    "sandbox.moved": "now belongs to {region}",
    "sandbox.arrived": _arrived,
    "sandbox.relinquished": "given up, since {region} has taken it over",
    "sandbox.replicated": "{region} has a copy of its state",
    "sandbox.replication_failed": lambda data: f"no copy in {data['region']}: {_failure(data)}",
    "replica.updated": _replica_updated,
    "replica.copying": "copying beside {worker_id}",
    "replica.stored": lambda data: f"{size(data['layer']['stored_bytes'])} copied",
    "copy.volume_stored": lambda data: f"a volume, {size(data['layer']['stored_bytes'])} copied",
    "region.lost": "{region} is declared lost",
    "region.returned": "{region} is heard again",
    "region.restored": lambda data: _join("restored from a backup", data["backup_at"]),
}
