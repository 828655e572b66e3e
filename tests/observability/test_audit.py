"""Who did what inside a sandbox."""

import io
import tarfile

from sandlot import Sandbox
from tests.stacks import eventually


def test_commands_transfers_and_the_wake_that_they_cause_name_their_key(client, api, cli):
    box = Sandbox.create(client=client)
    (key_id,) = {each.actor for each in box.events()}
    assert key_id.startswith("ky")
    files, archive = (f"/v1/sandboxes/{box.id}/{each}" for each in ("files", "archive"))
    box.suspend()
    assert api.put(files, params={"path": "private/a"}, content=b"hello").is_success
    assert api.get(files, params={"path": "private/a"}).content == b"hello"
    assert api.get(files, params={"path": "private/none"}).status_code == 404
    packed = api.get(archive, params={"path": "private"}).content
    assert tarfile.open(fileobj=io.BytesIO(packed)).getnames() == ["a"]  # noqa: SIM115
    assert api.put(archive, params={"path": "private/b"}, content=packed).is_success
    assert api.put(archive, params={"path": "private/c"}, content=b"x" * 1024).is_client_error
    box.run("truncate -s 1G private/large")
    with api.stream("GET", files, params={"path": "private/large"}) as download:
        next(download.iter_raw())

    @eventually
    def recorded():
        found = list(box.events(type=["file.*", "command.*"], actor=key_id))
        assert len(found) == 9

    recorded()
    fields = "direction", "kind", "size_bytes", "outcome", "code"
    *whole, cut = [tuple(map(each.data.get, fields)) for each in box.events(type="file.*")]
    assert whole == [
        ("upload", "file", 5, "succeeded", None),
        ("download", "file", 5, "succeeded", None),
        ("download", "file", 0, "failed", "file_not_found"),
        ("download", "archive", 5, "succeeded", None),
        ("upload", "archive", 5, "succeeded", None),
        ("upload", "archive", 0, "failed", "invalid_request"),
    ]
    assert cut[3] == "interrupted" and 0 < cut[2] < 2**30
    assert [each.actor for each in box.events(type="sandbox.woken")] == [key_id]
    shown = cli.text("events", "--actor", key_id)
    assert "file.transferred" in shown and f"(key {key_id})" in shown and "private" not in shown
    assert cli.text("events", "--actor", f"ky{'a' * 16}local") == ""
