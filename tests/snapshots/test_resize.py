"""A sandbox that grows and shrinks."""

from tests.api_fixtures import WAIT, succeeded
from tests.snapshots.workspace import Workspace

MEMORY_KIB = "$(awk '/MemTotal/ { print $2 }' /proc/meminfo)"
EAT_MEMORY = f"dd if=/dev/zero of=/dev/null bs=$(({MEMORY_KIB} - 1024))K count=1"


def size_of(api, box):
    info = api.info(box.id)
    return info["memory_mib"], info["disk_mib"]


def test_a_full_disk_points_to_a_resize_that_keeps_all_running(api):
    box = Workspace(api)
    box.advance()
    api.run(
        box.id, "for size in 1G 64M 1M 4K; do while fallocate -l $size $((n++)); do :; done; done"
    )
    upload = {"params": {"path": "more"}, "content": bytes(2**20)}
    refusal = api.put(f"/v1/sandboxes/{box.id}/files", **upload)
    assert refusal.status_code == 507 and f"{box.id}/resize" in refusal.json()["detail"]

    assert box.do("resize", disk_mib=5000) == {}
    assert api.put(f"/v1/sandboxes/{box.id}/files", **upload).is_success
    box.advance()

    box.do("suspend")
    assert box.do("resize", disk_mib=6000) == {"source": "snapshot"}
    api.output(box.id, "fallocate -l 1500M even-more")
    box.advance()
    assert size_of(api, box) == (512, 6000)

    for body, status, why in (
        ({}, 400, "at least one"),
        ({"disk_mib": 5000}, 400, "cannot shrink"),
        ({"memory_mib": 1024}, 400, "restart: true"),
        ({"memory_mib": 1024**2, "restart": True}, 422, "more than any worker can give"),
    ):
        answer = api.post(f"/v1/sandboxes/{box.id}/resize", json=body)
        assert (answer.status_code, why in answer.json()["detail"]) == (status, True), answer.text


def test_a_restart_gives_more_memory_and_keeps_files_variables_and_volumes(api):
    succeeded(api.post("/v1/volumes", json={"name": "resized", "size_mib": 64}, params=WAIT))
    box = Workspace(api, env={"KEPT": "yes"}, volumes=[{"name": "resized", "path": "/work"}])
    box.advance()
    small = box.do("snapshots")["snapshot_id"]
    starved = api.run(box.id, EAT_MEMORY)
    assert starved["outcome"] == "out_of_memory" and "/resize" in starved["hint"]
    api.output(box.id, "echo unsynced | tee note /work/note")

    assert box.do("resize", memory_mib=1024, restart=True) == {"source": "boot"}
    seen = api.output(box.id, f"cat note /work/note; hostname; echo $KEPT {MEMORY_KIB}")
    *kept, memory_kib = seen.split()
    assert kept == ["unsynced", "unsynced", box.id, "yes"] and int(memory_kib) > 900_000
    assert size_of(api, box) == (1024, 4096)

    box.do("rollback", snapshot_id=small)
    box.advance()
    assert size_of(api, box) == (512, 4096)
    changes = api.history(sandbox_id=box.id, type="sandbox.resized")
    assert [each["data"]["size"]["memory_mib"] for each in changes] == [1024, 512]
    box.do("delete")
    succeeded(api.delete("/v1/volumes/resized", params=WAIT))
