import gc
import os

import pytest

pytest_plugins = [
    "tests.head_start",
    "tests.api_fixtures",
    "tests.s3_fixtures",
    "tests.server_fixtures",
    "tests.stack_fixtures",
    "tests.vm_fixtures",
]

# A folder's tests share a stack, and so run in one process. In these, each file has its own.
_SPLIT_BY_FILE = ("deploy", "fleet", "stack")
# These begin first, so that none of them is still running alone at the end. A process takes a
# group of one or two tests together with the next, so those stand earlier, and apart.
_LONGEST_FIRST = (
    *("state", "e2b", "egress", "machines", "test_chaos", "templates", "snapshotter", "test_fleet"),
    *("test_helm", "inside", "test_recovery", "guest", "test_installs", "history", "test_eks"),
    *("vmm", "test_compose", "client", "test_systemd", "contract", "faults"),
    *("cli", "test_regions", "test_down_and_up", "api", "test_private_stack", "test_foreground"),
    *("test_refusals", "test_install_firecracker", "store", "lifecycle"),
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests wait about half of the time. Each process's stacks take some 2 GiB."""
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
    return max(1, min(2 * len(os.sched_getaffinity(0)) + 1, memory_gib // 4, 8))


def pytest_collection_finish():
    """Or each full collection of garbage would visit all that the tests have imported."""
    gc.freeze()


def _group(item):
    folder = item.path.parent.name
    return item.path.stem if folder in _SPLIT_BY_FILE else folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    places = {group: place for place, group in enumerate(_LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(_group(item), len(places)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
