"""Every request that the adapter sends to Firecracker. Paths are those inside the jail."""

from typing import Any, NamedTuple

from sandlot_guest.protocol import GUEST_MAC
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import Devices
from sandlot_worker.microvm.host.network import TAP_NAME
from sandlot_worker.microvm.vmm.interface import ROOT_DRIVE, Rates, spare_drive_names
from sandlot_worker.microvm.vmm.jail import INITRAMFS_IN_JAIL, KERNEL_IN_JAIL, path_in_jail

CONSOLE = "/console"
STATE_TO_LOAD = "/state-to-load"
SAVED_STATE = "/saved-state"
SAVED_MEMORY = "/saved-memory"
# The memory is passed as standard input. Sealed memory has no path, and the jailer closes all but
# the first three descriptors.
_MEMORY_TO_LOAD = "/proc/self/fd/0"

_MIB = 1024**2


class Request(NamedTuple):
    method: str
    path: str
    body: dict[str, Any] | None = None


DESCRIBE = Request("GET", "/")
PAUSE = Request("PATCH", "/vm", {"state": "Paused"})
RESUME = Request("PATCH", "/vm", {"state": "Resumed"})
_SAVED = {"snapshot_path": SAVED_STATE, "mem_file_path": SAVED_MEMORY}
# Firecracker writes the pages that were dirtied since its last save into the existing file.
SAVE_CHANGES = Request("PUT", "/snapshot/create", {"snapshot_type": "Diff", **_SAVED})
SAVE_ALL = Request("PUT", "/snapshot/create", {"snapshot_type": "Full", **_SAVED})
_SERIAL = Request("PUT", "/serial", {"serial_out_path": CONSOLE})
_BALLOON = Request(
    "PUT", "/balloon", {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True}
)


def to_boot(size: Size, devices: Devices, kernel_arguments: str, rates: Rates) -> list[Request]:
    machine = {"vcpu_count": size.cpus, "mem_size_mib": size.memory_mib, "track_dirty_pages": True}
    kernel = {
        "kernel_image_path": KERNEL_IN_JAIL,
        "initrd_path": INITRAMFS_IN_JAIL,
        "boot_args": kernel_arguments,
    }
    drive = {
        # The agent mounts it.
        "is_root_device": False,
        "is_read_only": False,
        # By default a guest's fsync would not reach the host's disk.
        "cache_type": "Writeback",
    }
    card = {"host_dev_name": TAP_NAME, "guest_mac": GUEST_MAC}
    return [
        _SERIAL,
        Request("PUT", "/machine-config", machine),
        Request("PUT", "/boot-source", kernel),
        *(
            _drive("PUT", name, rates, {"path_on_host": path_in_jail(name), **drive})
            for name in _drives(devices)
        ),
        _card("PUT", rates, card),
        *([_BALLOON] if devices.balloon else []),
        Request("PUT", "/actions", {"action_type": "InstanceStart"}),
        PAUSE,
    ]


def to_load(devices: Devices, rates: Rates) -> list[Request]:
    snapshot = {
        "snapshot_path": STATE_TO_LOAD,
        "mem_backend": {"backend_type": "File", "backend_path": _MEMORY_TO_LOAD},
        "track_dirty_pages": True,
        "resume_vm": False,
    }
    # Set the rate limits again, since a snapshot has those of the worker that saved it.
    return [
        _SERIAL,
        Request("PUT", "/snapshot/load", snapshot),
        *(_drive("PATCH", name, rates, {}) for name in _drives(devices)),
        _card("PATCH", rates, {}),
    ]


def to_reopen(drive: str) -> Request:
    """Firecracker opens the drive's file again, and tells the guest its size."""
    body = {"drive_id": drive, "path_on_host": path_in_jail(drive)}
    return Request("PATCH", f"/drives/{drive}", body)


def _drives(devices: Devices) -> list[str]:
    return [ROOT_DRIVE, *spare_drive_names(devices)]


def _drive(method: str, name: str, rates: Rates, more: dict[str, Any]) -> Request:
    limiter = {
        "bandwidth": _bucket(rates.disk_mib_per_s, _MIB),
        "ops": _bucket(rates.disk_operations_per_s, 1),
    }
    return Request(method, f"/drives/{name}", {"drive_id": name, "rate_limiter": limiter, **more})


def _card(method: str, rates: Rates, more: dict[str, Any]) -> Request:
    limiter = {"bandwidth": _bucket(rates.network_mib_per_s, _MIB)}
    body = {"iface_id": "net", "rx_rate_limiter": limiter, "tx_rate_limiter": limiter, **more}
    return Request(method, "/network-interfaces/net", body)


def _bucket(per_s: float | None, unit: int) -> dict[str, int]:
    """A size of zero means no limit."""
    return {"size": int((per_s or 0) * unit), "refill_time": 1000}
