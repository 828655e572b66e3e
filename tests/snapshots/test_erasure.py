"""`admin tenant rm` with real VMs, caches and stored bytes, and a scheduler that crashes."""

import json

import pytest

from sandlot import Client, Sandbox, SandlotError
from sandlot_shared.protocol.layers import LayerCache
from tests.stacks import eventually, footprint
from tests.templates.images import save_image


def test_an_erased_tenant_leaves_no_vm_and_no_bytes(stack, crash_points, tmp_path):
    key = stack.new_tenant("leaving")
    as_tenant = {"env": stack.environ | {"SANDLOT_API_KEY": key}}
    volume, bucket = LayerCache(stack.data_dir).root.parent, stack.data_dir / "snapshots"
    archive = save_image(tmp_path / "image.tar")
    with stack.client() as client, Sandbox.create(client=client) as neighbour:
        neighbour.files.write("note", "mine")
        neighbour.suspend()
        vmms, layers = footprint(stack.data_dir).vmms, set(volume.glob("shelf/ly*"))
        stack.cli("template", "build", "own", "--archive", archive, **as_tenant)
        with Client(stack.url, key) as leaving:
            box = Sandbox.create("own", client=leaving, metadata={"team": "red"})
            table = stack.cli("usage", "--by", "metadata.team", **as_tenant).stdout
            assert [line.split()[0] for line in table.splitlines()[1:]] == [
                "(none)",
                "red",
                "(total)",
            ]
            tenant_id = stack.cli("admin", "tenant", "create", "leaving").stdout.strip()
            steps = [e for e in volume.glob("steps/*.owner") if e.read_text() == tenant_id]
            assert steps and (bucket / "tenants" / tenant_id).exists()
            assert set(volume.glob("shelf/ly*")) - layers

            unconfirmed = stack.cli("admin", "tenant", "rm", "leaving", check=False, input="")
            assert unconfirmed.returncode and "--yes" in unconfirmed.stderr
            for point in ("stopped", "purged"):
                (crash_points / f"scheduler.erasure.{point}").touch()
            erased = stack.cli("admin", "tenant", "rm", "leaving", "--yes", "--json")
            assert json.loads(erased.stdout)["stage"] == "done"
            assert not list(crash_points.glob("scheduler.erasure.*"))
            with pytest.raises(SandlotError, match="API key"):
                box.info()
        assert not (bucket / "tenants" / tenant_id).exists()

        @eventually
        def worker_has_nothing():
            assert set(footprint(stack.data_dir).vmms) <= set(vmms)
            assert set(volume.glob("shelf/ly*")) <= layers
            assert not any(each.with_suffix(".disk").exists() for each in steps)

        worker_has_nothing()
        neighbour.wake()
        assert neighbour.files.read_text("note") == "mine"
    assert "leaving" in stack.cli("admin", "tenant", "erasures").stdout
    assert "leaving" not in stack.cli("admin", "tenant", "ls").stdout
