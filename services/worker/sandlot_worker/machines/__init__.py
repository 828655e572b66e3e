"""The VMs of one host: starting them fast, watching them, and finding them again."""

from sandlot_worker.host.programs import HostError
from sandlot_worker.machines.host import HOST_PACKAGES, Host
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.release import release_host
from sandlot_worker.machines.restorer import LayerMissing
from sandlot_worker.machines.setup import fill_volume_ahead

__all__ = [
    "HOST_PACKAGES",
    "Host",
    "HostError",
    "LayerMissing",
    "Machine",
    "fill_volume_ahead",
    "release_host",
]
