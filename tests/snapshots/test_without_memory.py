"""A suspend or a snapshot can store the disk alone."""

from tests.api_fixtures import refused
from tests.snapshots.workspace import Workspace, empty_layer_cache


def files_of_layer(stack, operation):
    folder = stack.data_dir / "worker/volume/shelf" / f"ly{operation['id'][2:]}"
    return {each.name for each in folder.iterdir()} - {"layer.json", "stored"}


def test_the_disk_alone_has_every_file_and_boots_only_when_asked(api, stack):
    box = Workspace(api)
    box.advance()
    taken = api.do("snapshots", box.id, memory=False)
    assert files_of_layer(stack, taken) == {"disk"}
    assert api.get(f"/v1/snapshots/{taken['result']['snapshot_id']}").json()["memory"] is False

    # The VM goes on, and its next capture has all of its memory and shares that snapshot's disk.
    box.advance()
    whole = api.do("suspend", box.id)
    first, second = api.history(sandbox_id=box.id, type="sandbox.stored")
    assert second["data"]["layer"]["public_layers"] == first["data"]["layer"]["public_layers"] != []
    suspend = f"/v1/sandboxes/{box.id}/suspend"
    refused(api.post(suspend, json={"memory": False}), 409, "wrong_state", "/wake")
    empty_layer_cache(stack)
    box.advance()

    api.output(box.id, "touch /dev/shm/volatile; echo unsynced > note")
    disk_alone = api.do("suspend", box.id, memory=False)
    assert files_of_layer(stack, disk_alone) == {"disk"}
    assert disk_alone["result"]["stored_bytes"] < whole["result"]["stored_bytes"]
    empty_layer_cache(stack)
    command = api.post(f"/v1/sandboxes/{box.id}/commands", json={"shell": "true"})
    refused(command, 409, "wrong_state", "without its memory")
    assert box.do("wake") == {"source": "boot"}
    assert api.output(box.id, "cat journal note; ls /dev/shm").split() == [*"123", "unsynced"]
