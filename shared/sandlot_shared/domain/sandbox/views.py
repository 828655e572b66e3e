"""A sandbox as callers see it."""

from datetime import datetime

import msgspec

from sandlot_shared.domain.errors import FAULT
from sandlot_shared.domain.ownership import ReplicaStatus
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.domain.volume.state import describe_mounts
from sandlot_shared.protocol import wire


def describe(sandbox: Sandbox, region: str, now: datetime) -> wire.SandboxInfo:
    spec, failure = sandbox.spec, sandbox.failure or sandbox.held
    timers = msgspec.structs.asdict(spec.timers)
    del timers["checkpoint_is_default"]
    replica = sandbox.replica or ReplicaStatus(region)
    age_s = max((now - replica.saved_at).total_seconds(), 0) if replica.saved_at else None
    return wire.SandboxInfo(
        id=sandbox.id,
        name=spec.name,
        state=sandbox.state,
        cause=failure.cause if failure else None,
        fault=FAULT[failure.cause] if failure else None,
        message=failure.message if failure else None,
        template=spec.template,
        cpus=spec.size.cpus,
        memory_mib=spec.size.memory_mib,
        disk_mib=spec.size.disk_mib,
        env_names=list(spec.env_names),
        metadata=spec.metadata,
        network=msgspec.to_builtins(spec.network),
        volumes=describe_mounts(spec.volumes),
        public_ports=list(spec.public_ports),
        port_host=spec.port_host,
        on_worker_lost=spec.on_worker_lost,
        record=spec.record,
        newest_snapshot_id=sandbox.newest_snapshot_id,
        region=region,
        replica_region=spec.replica_region,
        replica_saved_at=replica.saved_at,
        replica_age_s=age_s and round(age_s, 1),
        replica_error=replica.failure.cause if replica.failure else None,
        created_at=sandbox.created_at,
        snapshot_id=spec.snapshot_id,
        parent_id=spec.parent_id,
        timeout_at=sandbox.timeout_at,
        **timers,
    )
