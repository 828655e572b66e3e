"""Checks each request against what Firecracker 1.16.1's API specification allows.

The table holds only the fields that we send, so a new one must be looked up before it passes.
"""

import pytest

from sandlot_shared.domain.sizes import Size
from sandlot_worker.microvm.vmm import firecracker_requests as requests
from sandlot_worker.microvm.vmm.firecracker_requests import Request
from sandlot_worker.microvm.vmm.interface import BOOT_DEVICES, Rates

COUNT = range(2**63)
# A field that ends in "!" is required.
BUCKET = {"size!": COUNT, "refill_time!": COUNT}
LIMITER = {"bandwidth": BUCKET, "ops": BUCKET}
DRIVE = {"drive_id!": str, "path_on_host": str, "rate_limiter": LIMITER}
CARD = {"iface_id!": {"net"}, "rx_rate_limiter": LIMITER, "tx_rate_limiter": LIMITER}
BEFORE_START = {
    ("GET", "/"): None,
    ("PUT", "/serial"): {"serial_out_path": str},
    ("PUT", "/machine-config"): {
        "vcpu_count!": range(1, 33),
        "mem_size_mib!": COUNT,
        "track_dirty_pages": bool,
    },
    ("PUT", "/boot-source"): {"kernel_image_path!": str, "initrd_path": str, "boot_args": str},
    ("PUT", "/drives/{id}"): DRIVE
    | {
        "is_root_device!": bool,
        "path_on_host!": str,
        "is_read_only!": bool,
        "cache_type": {"Unsafe", "Writeback"},
    },
    ("PUT", "/network-interfaces/net"): CARD | {"host_dev_name!": str, "guest_mac": str},
    ("PUT", "/balloon"): {
        "amount_mib!": COUNT,
        "deflate_on_oom!": bool,
        "free_page_reporting": bool,
    },
    ("PUT", "/actions"): {"action_type!": {"InstanceStart"}},
    ("PUT", "/snapshot/load"): {
        "snapshot_path!": str,
        "mem_backend!": {"backend_type!": {"File", "Uffd"}, "backend_path!": str},
        "track_dirty_pages": bool,
        "resume_vm": bool,
    },
}
AFTER_START = {
    ("GET", "/"): None,
    ("PATCH", "/vm"): {"state!": {"Paused", "Resumed"}},
    ("PATCH", "/drives/{id}"): DRIVE,
    ("PATCH", "/network-interfaces/net"): CARD,
    ("PUT", "/snapshot/create"): {
        "snapshot_path!": str,
        "mem_file_path!": str,
        "snapshot_type": {"Full", "Diff"},
    },
}
STARTS = ("/actions", "/snapshot/load")


def check_value(value, allowed):
    if isinstance(allowed, dict):
        fields = {name.rstrip("!"): kind for name, kind in allowed.items()}
        assert {name[:-1] for name in allowed if name.endswith("!")} <= set(value) <= set(fields)
        for name in value:
            check_value(value[name], fields[name])
    elif isinstance(allowed, type):
        assert type(value) is allowed
    else:
        assert value is None if allowed is None else value in allowed


def check_life(life):
    routes, configured = BEFORE_START, False
    for method, path, body in life:
        if path.startswith("/drives/"):
            assert path == f"/drives/{body['drive_id']}" and body["drive_id"].isalnum()
            path = "/drives/{id}"
        assert (method, path) in routes
        check_value(body, routes[method, path])
        assert not (configured and path == "/snapshot/load")
        configured |= path not in ("/", "/serial")
        if path in STARTS:
            # Without this a diff holds every page that is in memory, and none that was swapped.
            assert any(each.body and each.body.get("track_dirty_pages") for each in life)
            routes = AFTER_START
    assert routes is AFTER_START


@pytest.mark.parametrize("rates", [Rates(), Rates(100, 2000, 50)])
def test_every_request_is_one_that_firecracker_takes_at_that_point(rates):
    later = [each for name, each in vars(requests).items() if is_public_request(name, each)]
    assert len(later) >= 4
    later.append(requests.to_reopen("drive0"))
    check_life(
        [requests.DESCRIBE, *requests.to_boot(Size(3, 4096), BOOT_DEVICES, "quiet", rates), *later]
    )
    check_life([requests.DESCRIBE, *requests.to_load(BOOT_DEVICES, rates), *later])


def is_public_request(name, value):
    return isinstance(value, Request) and not name.startswith("_")


@pytest.mark.parametrize(
    "wrong",
    [
        Request("PATCH", "/vm", {"state": "Running"}),
        Request("PATCH", "/vm", {"state": "Paused", "force": True}),
        Request("PUT", "/snapshot/create", {"snapshot_path": "/state"}),
        Request("PUT", "/serial", {"serial_out_path": "/console"}),
    ],
)
def test_the_check_refuses_a_wrong_request(wrong):
    with pytest.raises(AssertionError):
        check_life([*requests.to_load(BOOT_DEVICES, Rates()), wrong])
