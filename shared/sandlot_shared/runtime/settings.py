"""Settings. Each field is read from the variable of its name: `region` from `SANDLOT_REGION`."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from sandlot_shared.runtime.ids import REGION_PATTERN

DEFAULT_DATA_DIR = "/var/lib/sandlot"
DEFAULT_CACHE_DIR = "/var/cache/sandlot"
DEFAULT_LISTEN = "127.0.0.1:7900"

Address = Annotated[str, Meta(pattern=r"^.+:\d{1,5}$")]
WorkerId = Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")]
Positive = Annotated[int, Meta(ge=1)]


class SettingsError(Exception):
    pass


class ServiceSettings(Struct, kw_only=True, frozen=True):
    region: Annotated[str, Meta(pattern=f"^{REGION_PATTERN}$")] = "local"
    nats_url: Annotated[str, Meta(pattern=r"^(?!.*://[^,]*[/?#][^,]*@)")]
    """A password in it must be percent-encoded, or the client's error would quote it."""
    nats_credentials_file: str | None = None
    nats_ca_file: str | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    otlp_endpoint: str | None = None


class ControlSettings(ServiceSettings, kw_only=True, frozen=True):
    database_url: str
    encryption_key_file: str
    webhook_private_cidrs: str | None = None
    nats_tenants_credentials_file: str | None = None
    """The credentials of the NATS account that holds the tenants' streams."""
    checkpoint_every_s: Annotated[float, Meta(ge=0)] = 900
    """The checkpoint interval of sandboxes that were created without one. 0 means never."""
    tenant_queue_limit: Positive = 1000
    """How many of one tenant's sandboxes may wait for a worker, counting its forks' children."""


class ApiSettings(ControlSettings, kw_only=True, frozen=True):
    listen: Address = DEFAULT_LISTEN
    ports_domain: Annotated[str, Meta(pattern=r"^[a-z0-9-]+(\.[a-z0-9-]+)*$")] = "localhost"
    regions: str = ""
    """`name=URL` of each region's api, including this one."""
    peer_key_file: str | None = None
    behind_tls: bool = False
    """Whether callers reach the api by HTTPS, through a proxy."""
    tls_cert_file: str | None = None
    """With these two, the api itself serves HTTPS. It follows changes to the files."""
    tls_key_file: str | None = None


class SchedulerSettings(ControlSettings, kw_only=True, frozen=True):
    pool_size: Annotated[int, Meta(ge=0)] = 4
    template_pools: str = ""
    operation_timeout_s: Annotated[float, Meta(gt=0)] = 180
    transfer_timeout_s: Annotated[float, Meta(gt=0)] = 900
    collect_after_s: Annotated[float, Meta(ge=0)] = 3600
    activity_retention_s: Annotated[float, Meta(gt=0)] = 30 * 24 * 3600
    history_retention_s: Annotated[float, Meta(gt=0, le=10**10)] | None = None
    record_limit_mib: Annotated[int, Meta(ge=2, le=10**9)] = 1024
    worker_grace_s: Annotated[float, Meta(ge=10)] = 60
    stream_replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    metrics_listen: Address | None = None
    nats_account_seed_file: str | None = None
    """With it, the scheduler has NATS itself refuse revoked credentials."""


class HostSettings(Struct, kw_only=True, frozen=True):
    """The settings for running VMs on a host, with or without a control plane."""

    data_dir: str = DEFAULT_DATA_DIR
    cache_dir: str = DEFAULT_CACHE_DIR
    debian_mirror: str | None = None
    vmm: Literal["auto", "firecracker", "qemu"] = "auto"
    firecracker_dir: str | None = None
    """Holds `firecracker` and `jailer`. By default the cache's `firecracker` folder, then PATH."""
    accelerator: Literal["auto", "kvm", "tcg"] = "auto"
    allow_emulation: bool | None = None
    """Whether `auto` may fall back on emulation.

    By default it may not in a fleet, or in a stack that listens beyond loopback.
    """
    guest_architecture: Literal["x86_64", "aarch64"] | None = None
    """By default the host's.

    A foreign architecture is for tests, and always runs on QEMU's emulation.
    """
    volume_gib: Positive = 256
    disk_mib_per_s: Positive | None = None
    disk_operations_per_s: Positive | None = None
    network_mib_per_s: Annotated[float, Meta(ge=0.125)] | None = None
    """The three rates above are limits per sandbox. The network's applies to each direction."""
    snapshot_cache_gib: Annotated[float, Meta(ge=0)] = 32
    auto_pool_size: Annotated[int, Meta(ge=0, le=100)] = 8
    """The most clones in a pool that follows demand."""
    auto_pool_memory_mib: Annotated[int, Meta(ge=0)] = 8192
    """The most `memory_mib` that the clones of all such pools have together."""
    auto_pool_window_s: Annotated[float, Meta(ge=15, le=3600)] = 120
    """How long a create counts as demand."""


class WorkerSettings(ServiceSettings, kw_only=True, frozen=True):
    worker_id: WorkerId
    worker_key_file: str
    worker_listen: Address = "127.0.0.1:0"
    worker_advertise_host: str | None = None
    worker_tls: bool | None = None
    """By default on, unless the worker listens on loopback."""
    worker_slots: Annotated[int, Meta(ge=1, le=1024)] = 128
    """Limited because a heartbeat holds a report on each sandbox, and must fit in one message."""
    worker_memory_mib: Positive | None = None
    prepare_templates: Annotated[
        str, Meta(pattern=r"^((base|dev|docker|science|base-science)([, ]+|$))*$")
    ] = ""
    """The built-in templates that the worker readies once it has started, in their default size."""
    private_registries: str = ""
    build_cache_gib: Annotated[float, Meta(ge=0)] = 20
    memory_overcommit: Annotated[float, Meta(gt=0)] = 3
    disk_overcommit: Annotated[float, Meta(gt=0)] = 10


class EgressSettings(Struct, kw_only=True, frozen=True):
    egress_dns: str | None = None
    """The resolvers' addresses, each with an optional port. By default the host's resolvers."""
    egress_ca_file: str | None = None
    egress_private_cidrs: str | None = None


class SnapshotterSettings(ServiceSettings, kw_only=True, frozen=True):
    worker_id: WorkerId
    worker_key_file: str
    data_dir: str = DEFAULT_DATA_DIR
    store_url: str | None = None
    """A folder or `s3://bucket/prefix`. By default, `snapshots` in the data folder."""
    peer_stores: str = ""
    """`region=URL` of each store from which snapshots may be copied."""


S = TypeVar("S", bound=Struct)


def variable_name(field: str) -> str:
    return f"SANDLOT_{field.upper()}"


def load(kind: type[S], environ: Mapping[str, str] = os.environ) -> S:
    """Raises `SettingsError`, naming the variable, if one is missing or malformed."""
    values = {}
    for field in msgspec.structs.fields(kind):
        name = variable_name(field.name)
        if text := environ.get(name):
            try:
                values[field.name] = msgspec.convert(text, field.type, strict=False)
            except msgspec.ValidationError as error:
                # The value is left out of the message, because it may hold a password.
                raise SettingsError(f"{name}: {error}") from None
        elif field.required:
            raise SettingsError(f"{name} must be set")
    return kind(**values)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def by_region(field: str, text: str) -> dict[str, str]:
    """Parses `eu=one,us=other`."""
    pairs = [each.strip().partition("=") for each in text.split(",") if each.strip()]
    if not all(re.fullmatch(REGION_PATTERN, region) and value for region, _, value in pairs):
        raise SettingsError(f"{variable_name(field)} must be region=URL, separated by commas")
    return {region: value for region, _, value in pairs}


def pool_sizes(text: str) -> dict[str, int]:
    """Parses `tenant/template=2,tenant/other=0`."""
    words = text.replace(",", " ").split()
    if not all(re.fullmatch(r"[^/=]+/[^/=:]+=(100|[0-9]{1,2})", each) for each in words):
        raise SettingsError("SANDLOT_TEMPLATE_POOLS must be TENANT/TEMPLATE=N, with N up to 100")
    return {name: int(size) for name, _, size in (each.partition("=") for each in words)}
