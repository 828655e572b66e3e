"""A volume's files without a sandbox, on real VMs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from sandlot import Client, InvalidRequestError, MountVolume, NotFoundError, Sandbox
from tests.snapshots.workspace import empty_layer_cache
from tests.stacks import eventually
from tests.support import vmm_pids


def servers_of(stack):
    return {name: pids for name, pids in vmm_pids(stack).items() if name.startswith("fs")}


@eventually
def check_no_server(stack):
    assert not servers_of(stack)


def test_uploads_are_committed_and_a_sandbox_takes_over_from_the_unseen_server(stack):
    with Client(stack.url, stack.new_tenant("uploader")) as client:
        volume_id = client.volumes.create("data", size_mib=64).id
        files, names = client.volumes.files("data"), [f"in/{n}" for n in range(8)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: files.write(name, name), names))
        assert files.move("in/0", "../../zero").path == "/zero"
        files.remove("/in/1")
        assert [each.path for each in files.list("/", depth=2)][:2] == ["/in", "/in/2"]

        # On a slow host, a server can reach its idle timeout during a commit.
        leases = list(client.events(type="volume.leased"))
        assert len(leases) <= 3
        assert not client.sandboxes() and client.volumes.get("data").writer_id is None
        assert not list(client.events(type="sandbox.*"))
        assert {each.kind for each in client.operations()} == {"create_volume", "commit"}
        server_id = leases[-1].data["writer_id"]
        for reference in server_id, server_id[:6]:
            with pytest.raises(NotFoundError):
                Sandbox.get(reference, client=client)

        with Sandbox.create(client=client, volumes=[MountVolume("data", "/data")]) as box:
            assert box.run("cat /data/zero; ls /data/in | wc -l").stdout == "in/06\n"
            box.run("cd /data; ln -s /etc/passwd link; ln -s /tmp out; head -c 9M /dev/zero > big")
            with pytest.raises(NotFoundError):
                files.read("link")
            files.mkdir("tmp")
            files.write("out/kept", "through the writer")
            assert box.run("cat /data/tmp/kept").stdout == "through the writer"
            with pytest.raises(InvalidRequestError):
                files.remove("/", recursive=True)
            box.delete(commit=False)

        check_no_server(stack)
        empty_layer_cache(stack, "ly*")
        assert files.read_text("tmp/kept") == "through the writer"
        assert len(files.read("big")) == 9 * 1024**2

        files.write("last", "acknowledged")
        for pids in servers_of(stack).values():
            with suppress(ProcessLookupError):
                os.kill(*pids, signal.SIGKILL)
        assert files.read_text("last") == "acknowledged"
        client.volumes.delete("data")
        usage = client.usage(by="sandbox")
        assert usage.sandboxes == 1
        assert next(e for e in usage.parts if e.key == volume_id).storage_gib_seconds > 0
        check_no_server(stack)


def test_the_command_line_copies_a_folder_in_and_out(stack, tmp_path):
    (tmp_path / "set/deep").mkdir(parents=True)
    (tmp_path / "set/deep/é 1.csv").write_bytes(b"a,b\r\n")
    stack.cli("volume", "create", "sets", "--size-mib", 16)
    stack.cli("volume", "cp", tmp_path / "set", "sets:")
    stack.cli("volume", "files", "mv", "sets:set/deep", "flat")
    assert "/flat/é 1.csv" in stack.cli("volume", "files", "ls", "sets:flat").stdout
    stack.cli("volume", "cp", "sets:/flat", tmp_path)
    assert (tmp_path / "flat/é 1.csv").read_bytes() == b"a,b\r\n"

    (tmp_path / "large").write_bytes(bytes(20 * 1024**2))
    full = stack.cli("volume", "cp", tmp_path / "large", "sets:", check=False)
    assert "No space left" in full.stderr and "a larger size_mib" in full.stderr
    stack.cli("volume", "rm", "sets")
    check_no_server(stack)
