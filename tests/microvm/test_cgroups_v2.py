"""Hosts differ, but every guest has cgroup v2. So that side of the module runs in one."""

import io
import re
import subprocess
import tarfile
from pathlib import Path

from sandlot_worker.microvm.host import cgroups
from tests.vm_fixtures import output_of

EXERCISE = """
import subprocess, sys
group = parent_cgroup().child("sandlot-test")
assert group.version == 2
group.create(Limits(memory_bytes=32 * 2**20, cpus=1.5, tasks=8))
group.set_priority(Priority.URGENT)
assert Path(group.cpu, "cpu.weight").read_text() == "800\\n"
group.set_priority(Priority.BACKGROUND)
assert Path(group.cpu, "cpu.idle").read_text() == "1\\n"
group.set_priority(Priority.NORMAL)
assert Path(group.cpu, "cpu.weight").read_text() == "100\\n"
assert Path(group.cpu, "cpu.max").read_text() == "150000 100000\\n"
hog = subprocess.Popen(
    [sys.executable, "-c", "input(); b'x' * 100_000_000"],
    stdin=subprocess.PIPE,
    preexec_fn=lambda: group.join_files[0].write_text("0"),
)
assert (group.members(), group.out_of_memory_kills()) == ({hog.pid}, 0)
hog.communicate(b"\\n")
assert (group.members(), group.out_of_memory_kills()) == (set(), 1)
group.remove()
print(Path(group.cpu).exists())
"""


async def test_limits_priority_and_removal(launch):
    machine = await launch()
    program = Path(cgroups.__file__).read_text() + EXERCISE
    assert (
        await output_of(machine.agent, "python3 -", user="root", stdin=program.encode()) == "False"
    )


SYSTEMD = ("/lib/systemd/systemd", "/usr/bin/systemctl", "/usr/bin/systemd-run")
# Stands for a worker: it makes a VM's group, leaves a process there, and ends.
WORKER = """
import sys
group = parent_cgroup().child(sys.argv[1])
group.create(Limits(memory_bytes=32 * 2**20, cpus=1.5, tasks=8))
subprocess.run(["systemctl", "daemon-reload"], check=True)
group.set_priority(Priority.URGENT)
quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
vm = subprocess.Popen(["sleep", "600"], **quiet)
group.join_files[0].write_text(str(vm.pid))
"""
BOOT_SYSTEMD = """
set -e
echo +cpu +memory +pids > /sys/fs/cgroup/cgroup.subtree_control
mkdir -p /sys/fs/cgroup/host /etc/systemd/system
echo [Unit] > /etc/systemd/system/default.target
cat > /root/init <<END
umount -l /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup; mount -t tmpfs tmpfs /run
exec env container=test systemd --log-target=null
END
setsid unshare --pid --fork --mount-proc sh -c 'echo 0 > /sys/fs/cgroup/host/cgroup.procs
    exec unshare --cgroup sh /root/init' > /dev/null 2>&1 &
until grep -qs . /sys/fs/cgroup/host/init.scope/cgroup.procs; do sleep 0.2; done
head -1 /sys/fs/cgroup/host/init.scope/cgroup.procs
"""
UNDER_SYSTEMD = """
set -e
until systemctl is-active --quiet default.target 2> /dev/null; do sleep 0.2; done
for name in first second; do systemd-run --quiet --scope python3 /root/worker.py $name; done
systemctl daemon-reload
cd /sys/fs/cgroup/sandlot-vms.scope
for name in first second; do
    echo $(cat $name/cpu.max $name/cpu.weight $name/memory.max $name/pids.max $name/pids.current)
done
systemctl show --property=Conflicts sandlot-vms.scope
kill $(cat first/cgroup.procs second/cgroup.procs)
while [ -e /sys/fs/cgroup/sandlot-vms.scope ]; do sleep 0.2; done
"""


async def copy_this_hosts_systemd(agent):
    """With its own libraries and loader, since the guest's may be of another release."""
    listing = subprocess.check_output(["ldd", *SYSTEMD], text=True)
    (loader,) = set(re.findall(r"^\s+(/\S+) \(", listing, re.MULTILINE))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path in {*SYSTEMD, loader, *re.findall(r"=> (/\S+)", listing)}:
            tar.add(path, f"opt/{Path(path).name}")
    archive.seek(0)
    while chunk := archive.read(3 * 2**20):
        await output_of(agent, "cat >> /dev/shm/tar", user="root", stdin=chunk)
    await output_of(agent, "tar -xf /dev/shm/tar -C /", user="root")
    for name in (Path(path).name for path in SYSTEMD):
        script = f'#!/bin/sh\nexec /opt/{Path(loader).name} --library-path /opt /opt/{name} "$@"'
        install = f"cat > /usr/bin/{name}; chmod +x /usr/bin/{name}"
        await output_of(agent, install, user="root", stdin=script.encode())


async def test_limits_outlast_reloads_of_systemd_and_restarts_of_the_worker(launch):
    agent = (await launch()).agent
    await copy_this_hosts_systemd(agent)
    worker = Path(cgroups.__file__).read_text() + WORKER
    await output_of(agent, "cat > /root/worker.py", user="root", stdin=worker.encode())
    pid = await output_of(agent, BOOT_SYSTEMD, user="root")

    enter = f"echo $$ > /sys/fs/cgroup/host/init.scope/cgroup.procs; exec nsenter -a -t {pid} sh"
    seen = await output_of(agent, enter, user="root", stdin=UNDER_SYSTEMD.encode())
    assert seen.splitlines() == [*[f"150000 100000 800 {32 * 2**20} 8 1"] * 2, "Conflicts="]
