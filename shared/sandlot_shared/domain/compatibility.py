"""Whether saved memory loads on a worker. Placement and the worker both ask."""

from typing import Protocol


class Saved(Protocol):
    @property
    def compatibility(self) -> str:
        """The VMM's release series, its virtual hardware and the CPU's model."""

    @property
    def cpu_features(self) -> str:
        """The names of the CPU features that a guest is given, with spaces between."""


class Offered(Saved, Protocol):
    @property
    def former_compatibilities(self) -> tuple[str, ...]:
        """The worker's names in snapshots that hashed the host's CPU flags and list no features."""


def loads(saved: Saved, offered: Offered) -> bool:
    return _same_kind(saved, offered) and not missing_features(saved, offered)


def missing_features(saved: Saved, offered: Offered) -> list[str]:
    """Empty also if more than the CPU's features differs."""
    if not _same_kind(saved, offered):
        return []
    return sorted(set(saved.cpu_features.split()).difference(offered.cpu_features.split()))


def _same_kind(saved: Saved, offered: Offered) -> bool:
    return saved.compatibility in (offered.compatibility, *offered.former_compatibilities)
