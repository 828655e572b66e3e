"""Changes of configuration. They are history only: no decider reads them, and none has a secret."""

from datetime import datetime
from typing import Any

from sandlot_shared.domain.events.base import BaseEvent
from sandlot_shared.protocol.wire import Ceiling, Defaults


class KeyCreated(BaseEvent, frozen=True, tag="key.created"):
    """An API key was issued."""

    key_id: str
    label: str = ""
    scopes: tuple[str, ...] = ()
    expires_at: datetime | None = None


class KeyRevoked(BaseEvent, frozen=True, tag="key.revoked"):
    """An API key no longer works."""

    key_id: str


class SecretSet(BaseEvent, frozen=True, tag="secret.set"):
    """A secret was created, or given a new value."""

    name: str


class SecretDeleted(BaseEvent, frozen=True, tag="secret.deleted"):
    """A secret was deleted."""

    name: str


class LinkCreated(BaseEvent, frozen=True, tag="link.created"):
    """A link to a sandbox's port was made."""

    link_id: str
    sandbox_id: str
    port: int
    expires_at: datetime | None = None


class LinkRevoked(BaseEvent, frozen=True, tag="link.revoked"):
    """A link no longer works."""

    link_id: str
    sandbox_id: str


class CreateDuplicated(BaseEvent, frozen=True, tag="create.duplicated"):
    """Another region has served the same create, and neither's sandboxes were deleted for that."""

    sandbox_ids: tuple[str, ...]
    other_region: str
    other_sandbox_ids: tuple[str, ...]


class QuotaChanged(BaseEvent, frozen=True, tag="quota.changed"):
    """The tenant's limits, as they are now. One that is absent does not apply."""

    quota: dict[str, Any]
    tenant_id: str = ""


class CeilingChanged(BaseEvent, frozen=True, tag="ceiling.changed"):
    """The most network access and public ports that the tenant may have from now on."""

    tenant_id: str
    ceiling: Ceiling


class DefaultsChanged(BaseEvent, frozen=True, tag="defaults.changed"):
    """What the tenant's creates get from now on, for the fields that they leave out."""

    tenant_id: str
    defaults: Defaults


class ConfinementChanged(BaseEvent, frozen=True, tag="confinement.changed"):
    """The only regions that the tenant may use from now on. Null for all."""

    tenant_id: str
    regions: tuple[str, ...] | None


class WebhookSet(BaseEvent, frozen=True, tag="webhook.set"):
    """A webhook was created or changed. `origin` is its URL's scheme, host and port."""

    name: str
    origin: str
    types: tuple[str, ...] = ()


class WebhookReplayed(BaseEvent, frozen=True, tag="webhook.replayed"):
    """A webhook's cursor was moved."""

    name: str


class WebhookDisabled(BaseEvent, frozen=True, tag="webhook.disabled"):
    """A webhook gets no more deliveries."""

    name: str
    reason: str


class WebhookDeleted(BaseEvent, frozen=True, tag="webhook.deleted"):
    """A webhook was deleted."""

    name: str


class HostListSet(BaseEvent, frozen=True, tag="host_list.set"):
    """A host list was created or replaced."""

    name: str
    entries: tuple[str, ...]


class HostListDeleted(BaseEvent, frozen=True, tag="host_list.deleted"):
    """A host list was deleted."""

    name: str


class WorkerJoined(BaseEvent, frozen=True, tag="worker.joined"):
    """A worker sent its first heartbeat."""

    worker_id: str
    address: str


class WorkerLost(BaseEvent, frozen=True, tag="worker.lost"):
    """A worker stayed silent for longer than its grace period."""

    worker_id: str


class WorkerReturned(BaseEvent, frozen=True, tag="worker.returned"):
    """A lost worker is back."""

    worker_id: str


class WorkerDrainStarted(BaseEvent, frozen=True, tag="worker.drain_started"):
    """A worker gets no new sandboxes, and those that it has are moved."""

    worker_id: str


class WorkerDrainEnded(BaseEvent, frozen=True, tag="worker.drain_ended"):
    """A worker takes sandboxes again."""

    worker_id: str


class WorkerRemoved(BaseEvent, frozen=True, tag="worker.removed"):
    """A worker was removed from the fleet."""

    worker_id: str


class WorkerRevoked(BaseEvent, frozen=True, tag="worker.revoked"):
    """A worker's id, key and bus credentials were revoked for good."""

    worker_id: str


class TenantStreamRevoked(BaseEvent, frozen=True, tag="tenant.stream_revoked"):
    """The credentials for a tenant's JetStream stream were revoked."""

    tenant_id: str


class TenantCreated(BaseEvent, frozen=True, tag="tenant.created"):
    """A tenant was added."""

    tenant_id: str
    name: str


class TenantRemovalStarted(BaseEvent, frozen=True, tag="tenant.removal_started"):
    """A tenant was shut out, and its erasure has begun."""

    tenant_id: str
    name: str


class TenantRemoved(BaseEvent, frozen=True, tag="tenant.removed"):
    """A tenant was erased."""

    tenant_id: str
    name: str


class RegionRestored(BaseEvent, frozen=True, tag="region.restored"):
    """The region was restored from a backup, and all that happened after that backup is undone."""

    backup_at: datetime | None = None


class RegionLost(BaseEvent, frozen=True, tag="region.lost"):
    """An operator has declared another region lost, so its replicas here become sandboxes."""

    region: str


class RegionReturned(BaseEvent, frozen=True, tag="region.returned"):
    """A region that was declared lost is heard again."""

    region: str


ConfigEvent = (
    KeyCreated
    | KeyRevoked
    | SecretSet
    | SecretDeleted
    | LinkCreated
    | LinkRevoked
    | CreateDuplicated
    | QuotaChanged
    | CeilingChanged
    | DefaultsChanged
    | ConfinementChanged
    | WebhookSet
    | WebhookReplayed
    | WebhookDisabled
    | WebhookDeleted
    | HostListSet
    | HostListDeleted
    | WorkerJoined
    | WorkerLost
    | WorkerReturned
    | WorkerDrainStarted
    | WorkerDrainEnded
    | WorkerRemoved
    | WorkerRevoked
    | TenantStreamRevoked
    | TenantCreated
    | TenantRemovalStarted
    | TenantRemoved
    | RegionRestored
    | RegionLost
    | RegionReturned
)
