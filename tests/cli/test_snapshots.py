import json
import os
import pty
from contextlib import closing

from tests.client.faulty_link import FaultyLink


def test_a_workspace_is_suspended_rolled_back_and_forked(cli, client, name):
    cli.text("create", "--name", name, "-m", f"job={name}")
    box_id = cli.json("inspect", name)["id"]
    cli.text("exec", name, "sh", "-c", "echo first | tee /dev/shm/note > note; sync")
    snapshot = cli.json("snapshot", name, "--name", name, "--ttl", "1h")
    _, row = cli.text("snapshot", "ls", name).splitlines()
    assert row.split()[:4] == [snapshot["id"], name, "manual", box_id]

    assert "--restart" in cli.error("resize", name, "--memory-mib", "1024")
    assert cli.text("resize", name, "--disk-mib", "5000") == f"{name}\n"
    assert cli.json("inspect", name)["disk_mib"] == 5000
    assert "disk_mib from 4096 to 5000" in cli.text("events", name)

    assert cli.text("suspend", "--no-memory", name) == f"{name}\n"
    assert cli.json("inspect", name)["state"] == "suspended"
    assert "without its memory" in cli.error("exec", name, "true", code=125)
    cli.text("wake", "--no-memory", name)
    assert cli("exec", name, "cat", "note", "/dev/shm/note").stdout == b"first\n"

    assert cli.text("rollback", name, name) == f"{name}\n"
    assert cli.text("run", "--snapshot", name, "cat", "/dev/shm/note") == "first\n"
    _, child = cli.text("fork", name, "-n", "2").split()
    assert cli.text("exec", child, "cat", "/dev/shm/note") == "first\n"
    assert len(client.delete_sandboxes(metadata={"job": name})) == 3

    assert "no-such-snapshot" in cli.error("snapshot", "rm", "no-such-snapshot", name)
    assert client.snapshots(name=name) == []


def test_timers_and_labels_are_set_and_updated(cli, name):
    timers = ("--idle-timeout", "off", "--sandbox-timeout", "2h", "--no-auto-wake")
    info = cli.json("create", "--name", name, "-m", "a=1", "-m", "b=2", *timers)
    assert (info["idle_timeout_s"], info["timeout_s"], info["auto_wake"]) == (None, 7200, False)
    changes = ("--idle-timeout", "15m", "-m", "c=3", "--remove-metadata", "a")
    (info,) = cli.json("update", name, *changes)
    assert (info["idle_timeout_s"], info["timeout_s"], info["auto_wake"]) == (900, 7200, False)
    assert info["metadata"] == {"b": "2", "c": "3"}


def test_a_detached_command_runs_on(cli, box, name):
    script = f"until [ -e {name} ]; do sleep 0.1; done; echo done"
    command_id = cli.text("exec", "-d", "--keep-awake", box.id, "sh", "-c", script).strip()
    box.files.write(name, "")
    assert box.command(command_id).wait().stdout == "done\n"


def test_a_terminal_gets_a_bar_that_is_wiped_at_the_end(cli, stack, box):
    screen, terminal = pty.openpty()
    with closing(FaultyLink(stack.url)) as link:
        cli.environment["SANDLOT_URL"] = link.url
        link.plan_transfer("POST", box.wake(), 1 << 20, 4 << 20)
        with cli.start("wake", "--json", box.id, stderr=terminal) as process:
            stdout, _ = process.communicate()
    os.close(terminal)
    with open(screen, "rb", buffering=0) as reader:
        drawn = reader.read(4096).decode()
    assert json.loads(stdout)[0]["state"] == "succeeded"
    assert drawn.endswith("25%  1.0 MiB of 4.0 MiB\r\x1b[K")
