"""A real VM goes to another region and back, and outlives its region."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import pytest

from sandlot import Client, MountVolume, Sandbox
from tests.api_fixtures import refused
from tests.chaos.hosts import frozen
from tests.stacks import eventually, footprint
from tests.support import DIRECT

UNTIL_GO = "echo before; until [ -e go ]; do sleep 0.3; done; echo after"


def test_it_keeps_its_memory_its_volume_and_its_calls(stack, client, api):
    client.volumes.create("carried", size_mib=64)
    options = {"env": {"SECRET": "ü"}, "volumes": [MountVolume("carried", "/data")]}
    with (
        ThreadPoolExecutor() as threads,
        Sandbox.create(client=client, name="mover", record=True, **options) as box,
        Client(**vars(stack.us)) as there,
    ):

        def count_once():
            body, key = {"shell": "echo once >> /dev/shm/runs"}, {"Idempotency-Key": "count"}
            path = f"/v1/sandboxes/{box.id}/commands?wait=60"
            return api.post(path, json=body, headers=key).json()["id"]

        counted = count_once()
        box.run("head -c 8M /dev/urandom > /data/big; cd /data; md5sum big > /dev/shm/sum")
        box.start("python3 -m http.server -d /dev/shm 8000")
        link = httpx.URL(box.link(8000).url)
        has_printed = Event()
        waiting = threads.submit(box.run, UNTIL_GO, on_stdout=lambda _: has_printed.set())
        assert has_printed.wait(120)

        move = box.move("us", wait=False)
        # This call has no retries. It waits for the move, and is then served by us.
        assert api.output(box.id, "cd /data; md5sum -c /dev/shm/sum; echo $SECRET") == "big: OK\nü"
        assert client.wait(move).result["region"] == box.info().region == "us"
        box.files.write("go", "")
        assert waiting.result(120).stdout == "before\nafter\n"
        assert count_once() == counted

        @eventually
        def serves():
            assert httpx.get(f"{stack.url}/runs", headers={"Host": link.host}, **DIRECT).text == (
                "once\n"
            )

        serves()
        assert there.volumes.get("carried").writer_id == box.id and not client.volumes.list()

        @eventually
        def has_replica():
            info = box.info()
            assert info.replica_saved_at, info.replica_error

        stack.cli("update", "mover", "--replica-region", "eu")
        has_replica()
        box.run("echo more > /data/more")
        stack.cli("move", "mover", "eu")
        copies = [e.result["stored_bytes"] for e in client.operations(kind="copy", limit=2)]
        assert copies[0] < copies[1]
        assert box.run("cd /data; md5sum -c /dev/shm/sum; cat more").stdout == "big: OK\nmore\n"
        assert (box.info().region, box.info().replica_region) == ("eu", "us")
        assert [each.stdout for each in box.logs() if each.line == UNTIL_GO] == ["before\nafter\n"]

        @eventually
        def only_the_server_is_open():
            kinds = [each.type for each in box.events()]
            assert kinds.count("command.started") - kinds.count("command.exited") == 1

        only_the_server_is_open()
    client.volumes.delete("carried")


@pytest.mark.soak_only
def test_a_frozen_region_is_declared_lost_and_gives_its_sandbox_up(stack, client, us):
    def run(*arguments):
        return stack.cli(*arguments).stdout.strip()

    def vm_count():
        return sum(
            "qemu" in e or "firecracker" in e for e in footprint(stack.us_dir).processes.values()
        )

    with Sandbox.create(client=client) as source:
        source.run("echo built > note")
        client.templates.build("kept", sandbox_id=source.id)
    box = run(
        "create", "--template", "kept", "--name", "far", "--region", "us", "--replica-region", "eu"
    )
    run("exec", box, "-c", "echo copied >> note; sleep 9999 &> /dev/null &")
    taken_at = client.snapshot(run("snapshot", box)).created_at

    @eventually
    def is_copied():
        assert (us.info(box)["replica_saved_at"] or "") >= f"{taken_at:%FT%T}"

    is_copied()
    run("exec", box, "-c", "echo never copied >> note")
    assert vm_count()
    with frozen(list(footprint(stack.us_dir).processes), may_be_gone=True):
        assert run("admin", "region", "lost", "us").endswith("taken over: 1.")
        assert run("admin", "region", "ls").split()[-3:] == ["us", "lost", "0"]
        assert "region_lost" in stack.cli("exec", "far", "true", check=False).stderr
        run("wake", "far")
        assert run("exec", "far", "-c", "cat note; pgrep -c sleep") == "built\ncopied\n1"
    first = us.post(f"/v1/sandboxes/{box}/commands?wait=60", json={"shell": "cat note"})
    if first.is_success:
        assert first.json()["stdout"] == "built\ncopied\n"
    else:
        refused(first, 503, "unavailable")

    @eventually
    def is_given_up():
        assert us.info(box)["region"] == "eu" and not vm_count()

    is_given_up()
    assert run("admin", "region", "evacuate", "--to", "us").endswith("moved: 1.")
    assert run("exec", "far", "-c", "cat note; pgrep -c sleep") == "built\ncopied\n1"
    assert us.info(box)["region"] == "us"
    run("rm", "far")
    client.templates.delete("kept")
