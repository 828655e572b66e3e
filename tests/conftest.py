import gc
import os
from pathlib import Path

import pytest

pytest_plugins = [
    "tests.prebuilt",
    "tests.api_fixtures",
    "tests.s3_fixtures",
    "tests.server_fixtures",
    "tests.stack_fixtures",
    "tests.vm_fixtures",
]

# A folder's tests share a stack, so they form one xdist group and run in one process. In these
# folders each file starts its own stack, and is its own group.
_SPLIT_BY_FILE = ("deploy", "fleet", "stack")
# These files run BuildKit. With the rest of their folder, they would outlast all other groups.
_APART = ("test_dockerfiles", "test_like_docker")
# Long groups start first, so that none of them is still running alone at the end. xdist hands out
# a group of one or two tests together with the next group, so such groups stand early and apart.
_LONGEST_FIRST = (
    *("egress", "built_ins", "e2b", "compose", "test_dockerfiles", "test_like_docker"),
    *("snapshots", "microvm", "chaos", "pressure", "templates", "interpreter"),
    *("regions", "snapshotter", "test_fleet", "test_helm", "sandbox_io", "test_recovery"),
    *("guest", "test_installs", "observability", "console", "test_eks"),
    *("vmm", "test_compose", "client", "test_systemd", "contract", "faults"),
    *("cli", "test_down_and_up", "api", "test_private_stack", "test_foreground"),
    *("test_refusals", "test_install_firecracker", "store", "bus", "limits", "unit"),
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests wait about half of the time. Each process's stacks take some 2 GiB."""
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
    return max(1, min(2 * len(os.sched_getaffinity(0)) + 1, memory_gib // 4, 8))


def pytest_collection_finish():
    """Keeps the garbage collector from visiting, again and again, all that the tests imported."""
    gc.freeze()


def _group(item):
    folder = item.path.relative_to(Path(__file__).parent).parts[0]
    return item.path.stem if folder in _SPLIT_BY_FILE or item.path.stem in _APART else folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    places = {group: place for place, group in enumerate(_LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(_group(item), len(places)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
