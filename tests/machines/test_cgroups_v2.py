"""Hosts differ, but every guest has cgroup v2. So that side of the module runs in one."""

from pathlib import Path

from sandlot_worker.host import cgroups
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
