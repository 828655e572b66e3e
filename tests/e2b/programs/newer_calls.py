"""Calls that only newer SDKs have, and those that take long. Its argument is a scenario."""

import asyncio
import os
import sys

import e2b
from e2b import Sandbox, Secret, Template
from support import fetch, raises, until

EVERYTHING = ["0.0.0.0/0"]
# Answers with the request's head. An emulated guest would take seconds to import http.server.
SERVER = r"""
import contextlib, socket
server = socket.create_server(("127.0.0.1", 8000))
while True:
    client = server.accept()[0]
    with contextlib.suppress(OSError), client, client.makefile("rb") as request:
        head = b"".join(iter(lambda: request.readline().strip(), b""))
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + head)
"""


def output(box, command, **options):
    return box.commands.run(command, **options).stdout.strip()


async def forks_and_streams():
    box = Sandbox.create(envs={"KEPT": "yes"})
    watch = box.files.watch_dir("/tmp", include_entry=True)
    children = box.fork(count=2)
    assert [output(each, "echo $KEPT $E2B_SANDBOX_ID") for each in children] == [
        f"yes {each.sandbox_id}" for each in children
    ]
    assert len({each._envd_access_token for each in (box, *children)}) == 3
    oldest = Sandbox.list(
        order="asc", query=e2b.SandboxQuery(started_after=box.get_info().started_at)
    )
    assert oldest.next_items()[0].sandbox_id == box.sandbox_id
    assert all(each.kill() for each in children)

    assert box.pause() and not box.pause()
    box.connect()
    box.files.make_dir("/tmp/made")
    assert watch.get_new_events()[0].entry.type == e2b.FileType.DIR

    counter = box.commands.run("wc -c", background=True, stdin=True)
    box.commands.stream_input(counter.pid, (b"x" * 100_000 for _ in range(30)))
    counter.close_stdin()
    assert counter.wait().stdout == "3000000\n"

    named = box.create_snapshot(name="saved")
    assert named.names == ["saved:default"] and Template.get_info("saved").build_count == 1
    assert [e.snapshot_id for e in Sandbox.list_snapshots(name="saved").next_items()] == [
        named.snapshot_id
    ]
    copy = Sandbox.create("saved")
    assert copy.files.exists("/tmp/made") and copy.kill() and Template.delete("saved")

    box.pause()
    box.connect(on_resume="reboot")
    assert box.files.exists("/tmp/made") and not box.commands.list()
    box.kill()


async def file_metadata():
    def stored(path):
        return box.files.get_info(path).metadata

    box, first = Sandbox.create(), {"author": "a b", "empty": ""}
    assert box.files.write("a", "1", metadata={"Author": "a b", "empty": ""}).metadata == first
    box.files.write_files([{"path": f"dir/{n}", "data": n} for n in "xy"], metadata={"of": "both"})
    assert box.files.rename("a", "dir/a").metadata == first
    assert [each.metadata for each in box.files.list("dir")] == [first, *[{"of": "both"}] * 2]

    # A program in the guest sees the same attributes, and may set any bytes.
    odd = {"text": "ü".encode(), "latin": b"\xfc", "nul": b"a\0b"}
    script = f"import os\nfor k, v in {odd}.items(): os.setxattr('dir/x', 'user.e2b.' + k, v)\n"
    box.files.write("set.py", script + "print(os.getxattr('dir/x', 'user.e2b.of').decode())")
    assert output(box, "python3 -IS set.py") == "both"
    assert stored("dir/x") == {"of": "both", "text": "ü"}

    for largest in ({"k": "v" * 4033}, {f"{n:05}": "v" for n in range(90)}, {"k" * 246: "v"}):
        box.files.write("dir/a", "2", metadata=largest, use_octet_stream=True)
        assert stored("dir/a") == largest
    for too_large in ({"k": "v" * 4034}, {"k" * 247: "v"}):
        with raises(e2b.InvalidArgumentException, "metadata"):
            box.files.write("dir/a", "3", metadata=too_large)
    with raises(e2b.InvalidArgumentException, "cannot hold metadata"):
        box.files.write("/dev/shm/a", "3", metadata=first)
    assert box.files.read("dir/a") == "2" and not box.files.exists("/dev/shm/a")
    assert box.files.write("dir/a", "4").metadata is None and stored("dir/a") is None
    box.kill()


async def without_memory():
    on_timeout = {"action": "pause", "mode": "filesystem"}
    box = Sandbox.create(lifecycle={"on_timeout": on_timeout}, envs={"KEPT": "yes"})
    waiting = box.commands.run("sleep 600", background=True, timeout=0)
    output(box, "echo unsynced > note; touch /dev/shm/gone")
    box.create_snapshot(mode="filesystem")
    box.create_snapshot(name="disk-alone", mode="filesystem")
    assert box.pause(mode="filesystem") and not box.is_running()
    box.connect()
    assert output(box, "cat note; ls /dev/shm; pgrep sleep; echo $KEPT") == "unsynced\nyes"
    with raises(e2b.SandboxException, "was replaced"):
        waiting.wait()
    box.set_timeout(1)
    await until(lambda: box.get_info().state == e2b.SandboxState.PAUSED)
    box.kill()
    print(box.sandbox_id)


async def ports_and_deadlines():
    def serving(**options):
        box = Sandbox.create(**options)
        box.files.write("server.py", SERVER)
        box.commands.run("python3 -S server.py", background=True, timeout=0).disconnect()
        output(box, "until ss -Htln sport = :8000 | grep -q .; do sleep 0.5; done")
        return box, f"http://{box.get_host(8000)}"

    box, url = serving(lifecycle={"on_timeout": "pause", "auto_resume": True})
    assert fetch(url)[0] == 200 and fetch(f"http://{box.get_host(8001)}")[0] == 502
    assert fetch(f"http://{box.get_host(49999)}/contexts")[0] == 403
    assert fetch(f"http://{box.get_host(49983)}/files?path=server.py")[0] == 401
    box.set_timeout(5)
    await until(lambda: box.get_info().state == e2b.SandboxState.PAUSED)
    assert fetch(url)[0] == 200
    box.kill()

    network = {"allow_public_traffic": False, "mask_request_host": "inside:${PORT}"}
    box, url = serving(network=network)
    assert fetch(url)[0] == fetch(url, E2B_Traffic_Access_Token="wrong")[0] == 403
    status, seen = fetch(url, E2B_Traffic_Access_Token=box.traffic_access_token)
    assert status == 200 and b"inside:8000" in seen and b"token" not in seen.lower()
    box.pause()
    assert fetch(url, E2B_Traffic_Access_Token=box.traffic_access_token)[0] == 502
    box.connect().set_timeout(1)
    await until(lambda: not box.is_running())
    with raises(e2b.NotFoundException):
        box.get_info()


async def network():
    def reaches(host, scheme="http"):
        return output(box, f"curl -sf -o /dev/null {scheme}://{host}; echo $?") == "0"

    box = Sandbox.create()
    assert reaches("allowed.test") and reaches("other.test")
    box.update_network({"deny_out": ["198.51.100.0/24"], "allow_out": ["198.51.100.19"]})
    assert reaches("other.test") and not reaches("allowed.test")
    box.update_network({"allow_internet_access": False})
    assert not reaches("other.test") and box.get_info().allow_internet_access is False
    with raises(e2b.SandboxException, "denyOut"):
        box.update_network({"allow_out": ["allowed.test"]})

    secret = Secret.create("Token", "first", metadata={"of": "test"})
    with raises(e2b.SecretException, "already"):
        Secret.create("token", "again")
    updated = Secret.update(secret.secret_id, "rotated-value")
    assert (updated.name, updated.version, updated.metadata) == ("token", 2, {"of": "test"})
    headers = {"Authorization": f"Bearer {Secret.fill('token')}", "X-Plain": "written-value"}
    rules = {"allowed.test": [{"transform": {"headers": headers}}]}
    box.update_network({"allow_out": ["allowed.test"], "deny_out": EVERYTHING, "rules": rules})
    assert reaches("allowed.test", "https") and not reaches("other.test")
    assert box.get_info().network["allow_out"] == ["allowed.test"]
    assert [each.name for each in Secret.list().next_items()] == ["token"]
    assert Secret.destroy("token") and not Secret.exists("token")
    box.kill()


async def derived_templates():
    size = {"cpu_count": 1, "memory_mb": 256}
    first = (
        Template()
        .from_image(os.environ["IMAGE"], username="me", password=os.environ["IMAGE_PASSWORD"])
        .set_envs({"FROM": "first"})
        .run_cmd("id -un > first")
        .set_start_cmd("exec sleep 1111", "true")
    )
    Template.build(first, "first", **size)
    second = Template().from_template("first").run_cmd("echo $FROM > second")
    built = Template.build(second.set_start_cmd("exec sleep 2222", "true"), "second:v1", **size)
    assert [each.build_id for each in Template.list_builds("second").next_items()] == [
        built.build_id
    ]
    assert Template.delete("first")
    assert "second" in [each.template_id for each in Template.list().next_items()]
    box = Sandbox.create(f"second:{built.build_id}")
    seen = output(box, "cat first second; ps | grep -o 'sleep [12]...'", shell=["/bin/sh", "-c"])
    assert seen == "user\nfirst\nsleep 2222", seen
    box.kill()


async def refusals():
    box = Sandbox.create()
    for name, call in {
        "mcp": lambda: Sandbox.create(mcp={"github/example/server": {"run_cmd": "true"}}),
        "egressProxy": lambda: box.update_network({"egress_proxy": {"address": "proxy.test:1"}}),
        "paused-retention": lambda: box.set_paused_retention(86400),
    }.items():
        with raises(Exception, name):
            call()
    with raises(e2b.SandboxException, "404"):
        Sandbox.create("no-such-template")
    box.kill()


asyncio.run(globals()[sys.argv[1]]())
