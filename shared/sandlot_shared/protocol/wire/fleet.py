"""Regions and workers."""

from typing import Annotated

from msgspec import Meta, Struct


class RegionInfo(Struct):
    """Also the server-sent event `region`, when one stops or resumes answering."""

    name: str
    url: str | None
    reachable: bool


class WorkerInfo(Struct, kw_only=True):
    id: str
    vmm: str
    vmm_version: str
    accelerator: str
    architecture: str
    cpu: str
    choice_reason: Annotated[str, Meta(description="Why it runs this VMM.")]
    pool_ready: int
    pool_target: int
    slots: int
    slots_used: Annotated[int, Meta(description="By all tenants' sandboxes and builds.")]
    memory_mib: Annotated[int, Meta(description="What it lends, with overcommit.")]
    memory_reserved_mib: int
    disk_mib: int | None
    disk_reserved_mib: int
    draining: bool
    problems: Annotated[list[str], Meta(description="Why it cannot start or store sandboxes.")]
