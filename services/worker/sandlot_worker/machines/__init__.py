"""The VMs of one host: starting them fast, watching them, and finding them again."""

from sandlot_worker.host.programs import HostError
from sandlot_worker.machines.groundwork import Groundwork, wait_for_groundwork
from sandlot_worker.machines.host import HOST_PACKAGES, Host
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.release import release_host
from sandlot_worker.machines.restorer import LayerMissing

__all__ = [
    "HOST_PACKAGES",
    "Groundwork",
    "Host",
    "HostError",
    "LayerMissing",
    "Machine",
    "release_host",
    "wait_for_groundwork",
]
