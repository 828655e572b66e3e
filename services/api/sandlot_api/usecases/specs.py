"""Turns what a caller asks for into a sandbox's `Spec`."""

from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from sandlot_api.http.inputs import invalid
from sandlot_shared.domain.built_ins import BUILT_INS, built_in_name
from sandlot_shared.domain.events import Snapshot, Spec, Timers
from sandlot_shared.domain.sandbox import Sandbox, commands
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import wire


def for_create(
    body: wire.CreateSandbox, origin: Snapshot | None, network: wire.NetworkPolicy
) -> Spec:
    given = given_size(body)
    template, size = body.template, Size(**given)
    if origin:
        template, size = origin.made_from, origin.size
        for field, value in given.items():
            if value != getattr(size, field):
                raise invalid(field, f"must be the snapshot's, {getattr(size, field)}, or left out")
        named = (body.template, built_in_name(body.template))
        if wire.DEFAULT_TEMPLATE not in named and template not in named:
            raise invalid("template", f"must be the snapshot's, {template}, or left out")
    elif not body.memory:
        raise invalid("memory", "can be false only with a snapshot_id")
    return Spec(
        template=template,
        name=body.name,
        size=size,
        env_names=tuple(body.env),
        metadata=body.metadata or {},
        network=network,
        public_ports=_ports(body) or (),
        port_host=body.port_host,
        on_worker_lost=body.on_worker_lost,
        replica_region=body.replica_region or None,
        queue_timeout_s=body.queue_timeout_s,
        timers=Timers(**_given_timers(body)),
        snapshot_id=origin.id if origin else None,
    )


def with_default_checkpoints(spec: Spec, body: wire.CreateSandbox, every_s: float) -> Spec:
    if body.checkpoint_every_s is not UNSET or not every_s:
        return spec
    timers = replace(spec.timers, checkpoint_every_s=every_s, checkpoint_is_default=True)
    return replace(spec, timers=timers)


def of_template(spec: Spec, body: wire.CreateSandbox, version: Snapshot) -> Spec:
    """Its size is the template's, but for what the caller has given."""
    size = replace(version.size, **given_size(body))
    if size.disk_mib < version.size.disk_mib:
        raise invalid("disk_mib", f"must be at least the template's, {version.size.disk_mib}")
    version_id = version.copy_of or version.id
    return replace(spec, template=version.template, template_version=version_id, size=size)


def size_for_built_in(name: str, body: wire.CreateSandbox | wire.BuildTemplate) -> Size:
    template = BUILT_INS[name]
    size = replace(template.size, **given_size(body))
    if size.disk_mib < template.min_disk_mib:
        raise invalid("disk_mib", f"must be at least {template.min_disk_mib} for {name}")
    if size.memory_mib < template.min_memory_mib:
        raise invalid("memory_mib", f"must be at least {template.min_memory_mib} for {name}")
    return size


def given_size(body: wire.CreateSandbox | wire.BuildTemplate) -> dict[str, int]:
    return {key: getattr(body, key) for key in Size.__struct_fields__ if getattr(body, key)}


def for_children(
    body: wire.ForkSandbox, parent: Sandbox, env: dict[str, str], network: wire.NetworkPolicy | None
) -> Spec:
    spec, queue_timeout_s = parent.spec, body.queue_timeout_s
    return replace(
        spec,
        name=None,
        env_names=tuple(env),
        metadata=spec.metadata if body.metadata is None else body.metadata,
        queue_timeout_s=spec.queue_timeout_s if queue_timeout_s is None else queue_timeout_s,
        timers=replace(spec.timers, **_given_timers(body)),
        network=network or parent.coming_network,
        public_ports=spec.public_ports if (ports := _ports(body)) is None else ports,
        replica_region=spec.replica_region if body.replica_region is UNSET else body.replica_region,
        snapshot_id=None,
        template_version=None,
        recipe=None,
        volumes=(),
        parent_id=parent.id,
    )


def for_update(body: wire.UpdateSandbox) -> commands.Update:
    given = _given_timers(body)
    return commands.Update(
        body.metadata, Timers(**given), tuple(given), _ports(body), body.replica_region
    )


def _ports(body: wire.UpdateSandbox) -> tuple[int, ...] | None:
    return None if body.public_ports is None else tuple(sorted(set(body.public_ports)))


def _given_timers(body: wire.UpdateSandbox) -> dict[str, Any]:
    values = {field: getattr(body, field, UNSET) for field in Timers.__struct_fields__}
    if body.checkpoint_every_s is not UNSET:
        values["checkpoint_is_default"] = False
    return {field: value for field, value in values.items() if value is not UNSET}
