from tests.stacks import eventually

FLOOD = """
import socket
for n in range(3000):
    try: socket.getaddrinfo(f"host{n}.invalid", 80, socket.AF_INET)
    except OSError: pass
"""


def test_a_flood_of_denials_crowds_no_command_out_of_the_history(api, new_box):
    box = new_box(mode="allowlist", allow=["allowed.invalid"])
    path = f"/v1/sandboxes/{box.id}/commands"
    api.post(path, json={"argv": ["python3", "-IS", "-c", FLOOD]}).raise_for_status()

    @eventually
    def is_flooded():
        assert box.events("activity.dropped")

    is_flooded()
    # Nobody reads these, so their exits come from the guest, as the denials do.
    ids = {api.post(path, json={"shell": ":"}).json()["id"] for _ in range(20)}

    @eventually
    def has_all():
        for kind in ("command.started", "command.exited"):
            assert ids <= {each["command_id"] for each in box.events(kind)}

    has_all()
