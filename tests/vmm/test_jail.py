"""The jail, as the host's /proc shows it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from sandlot_shared.runtime.processes import stat_fields
from tests.vm_fixtures import eventually


def read_each(folder, read):
    """By path. A VMM's threads and descriptors come and go."""
    found = {}
    for path in Path(folder).iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            found[path] = read(path)
    return found


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


async def test_a_vmm_has_a_uid_of_its_own_and_no_privileges(restore):
    first, second = await restore(), await restore()
    status = status_of(first.pid)
    (uid,) = set(status["Uid"] + status["Gid"])
    assert int(uid) > 65535
    assert uid not in status_of(second.pid)["Uid"]
    assert status["Groups"] == []
    for capabilities in ("CapInh", "CapPrm", "CapEff", "CapAmb"):
        assert int(status[capabilities][0], 16) == 0
    # Firecracker's jailer leaves the bounding set, from which no_new_privs lets nothing be taken.
    assert first.platform.vmm == "firecracker" or int(status["CapBnd"][0], 16) == 0
    assert status["NoNewPrivs"] == ["1"]
    threads = read_each(f"/proc/{first.pid}/task", lambda thread: status_of(thread.name))
    assert {each["Seccomp"][0] for each in threads.values()} == {"2"}
    assert Path(f"/proc/{first.pid}/environ").read_bytes() == b""
    assert os.getsid(first.pid) == first.pid


async def test_a_vmm_sees_only_its_own_files_and_processes(restore, host_settings):
    machine = await restore()
    for kind in ("mnt", "net", "pid", "ipc", "uts"):
        assert os.readlink(f"/proc/{machine.pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    root = Path(f"/proc/{machine.pid}/root")
    assert not (root / host_settings.data_dir.lstrip("/")).exists()
    assert not (root / "etc").exists()
    assert [name for name in os.listdir(root / "proc") if name.isdigit()] == ["1"]
    mounts = [
        line.split() for line in Path(f"/proc/{machine.pid}/mountinfo").read_text().splitlines()
    ]
    # Whatever else it can write is a single file, or the jail's small folder in memory.
    writable = {mount[4]: mount[-3] for mount in mounts if mount[5].startswith("rw")}
    folders = {kind for name, kind in writable.items() if (root / name.lstrip("/")).is_dir()}
    assert "/disk" in writable and folders <= {"proc", "tmpfs"}
    assert shutil.disk_usage(root).total < 64 * 2**20
    held = read_each(f"/proc/{machine.pid}/fd", os.readlink).values()
    assert held and not [target for target in held if target.startswith(("net:", "pid:"))]


async def test_a_clone_cannot_write_the_memory_that_it_shares(restore):
    machine = await restore()
    held = read_each(f"/proc/{machine.pid}/fd", os.readlink)
    shared = [link for link, target in held.items() if "base-memory" in target]
    assert shared
    for link in shared:
        with open(link, "r+b", buffering=0) as memory, pytest.raises(PermissionError):
            memory.write(b"x")


async def test_a_vmm_runs_under_limits(restore):
    machine = await restore()
    cgroup = machine.resources.record.cgroup
    assert cgroup.members() == {machine.pid}
    for folder in cgroup.folders:
        assert str(machine.pid) in (folder / "cgroup.procs").read_text().split()
    memory, cpu = {
        1: ("memory.limit_in_bytes", "cpu.cfs_quota_us"),
        2: ("memory.max", "cpu.max"),
    }[cgroup.version]
    assert 512 < int(Path(cgroup.memory, memory).read_text()) / 2**20 < 1536
    assert Path(cgroup.cpu, cpu).read_text().split()[0] == "150000"
    assert int(Path(cgroup.pids, "pids.max").read_text()) < 256


async def test_the_kernels_timer_thread_for_a_vm_runs_under_a_limit(restore):
    machine = await restore()
    cgroup = machine.resources.record.cgroup
    shared = Path(cgroup.cpu).with_name("sandlot-kvm-pit")

    def started(pid):
        return int(stat_fields(int(pid))[19])

    def is_ours(path):
        is_timer = path.name.isdigit() and (path / "comm").read_text().startswith("kvm-pit/")
        return is_timer and started(path.name) >= started(machine.pid)

    def limited():
        with suppress(FileNotFoundError):
            return set((shared / "cgroup.procs").read_text().split())
        return set()

    threads = {path.name for path, found in read_each("/proc", is_ours).items() if found}
    # QEMU's microvm board emulates the timer in its own process.
    if (machine.platform.vmm, machine.platform.architecture) == ("firecracker", "x86_64"):
        assert threads
        # Those of other tests' VMs may have gone by then.
        await eventually(lambda: threads & set(os.listdir("/proc")) <= limited())
        quota = shared / ("cpu.cfs_quota_us" if cgroup.version == 1 else "cpu.max")
        assert quota.read_text().split()[0] == "50000"
    else:
        assert not threads
