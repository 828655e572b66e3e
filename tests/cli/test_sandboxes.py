import json
import re
import signal

import sandlot


def test_a_sandbox_from_create_to_rm(cli, name):
    sandbox_id = cli.text("create", "--name", name, "-m", f"job={name}").strip()
    assert cli.text("pause", name) == f"{name}\n"
    assert cli.text("ls", "-q", "--state", "paused", "-m", f"job={name}") == f"{sandbox_id}\n"
    assert cli.text("ls", "-q", "--search", name[1:], "--search", "BASE") == f"{sandbox_id}\n"
    assert "wake" in cli.error("exec", name, "true", code=125)

    waking = cli.text("wake", "--no-wait", sandbox_id[:14]).strip()
    assert cli.json("operation", "--wait", waking)["state"] == "succeeded"
    assert cli.json("inspect", name)["state"] == "running"

    assert "no-such-box" in cli.error("rm", "no-such-box", name)
    assert cli.json("ls", "--name", name) == []
    assert [info["state"] for info in cli.json("ls", "-a", "--name", name)] == ["deleted"]


def test_rm_by_metadata_spares_the_rest(cli, box, name):
    doomed = cli.json("create", "--name", name, "-m", f"job={name}")["id"]
    assert cli.text("rm", "-m", f"job={name}") == f"{doomed}\n"
    assert box.info().state == "running"


def test_text_from_users_stays_text(cli, box, name):
    box.update(metadata={"job": name, "note": "[red]x[/red]\x1b[2J\n\u202e"})
    for arguments in (("ls", "-m", f"job={name}"), ("inspect", box.id)):
        assert r"note=[red]x[/red]\x1b[2J\n\u202e" in cli.text(*arguments)


def test_events_follow_goes_from_history_to_live(cli, client, name):
    box = sandlot.Sandbox.create(client=client, name=name)
    with cli.start("events", "--follow", "--json", name) as process:
        assert json.loads(process.stdout.readline())["subject"] == box.id
        box.pause()
        assert any(json.loads(line)["type"] == "sandbox.paused" for line in process.stdout)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    (line,) = cli.text("events", "--target", name, "--type", "sandbox.paused").splitlines()
    assert line.split()[2:] == [box.id, "sandbox.paused", "paused"]
    box.suspend()
    suspended = r"^\S+ \S+  operation.succeeded +suspended in .* m?s, [\d.]+ [KM]iB stored$"
    assert re.search(suspended, cli.text("events", name), re.MULTILINE)


def test_cp_both_ways(cli, box, tmp_path):
    data = bytes(range(256))
    (tmp_path / "a:b").write_bytes(data)
    (tmp_path / "back").mkdir()
    cli.text("cp", "./a:b", f"{box.id}:/tmp")
    cli.text("cp", f"{box.id}:/tmp/a:b", "back")
    assert (tmp_path / "back" / "a:b").read_bytes() == data

    cli.text("cp", "-", f"{box.id}:piped", stdin=data)
    assert cli("cp", f"{box.id}:piped", "-").stdout == data


def test_a_wrong_key_is_one_line(cli):
    cli.environment["SANDLOT_API_KEY"] = "wrong"
    assert "key" in cli.error("rm", "one", "two")


def test_whoami_names_the_keys_tenant_and_scopes(cli):
    fields = dict(line.split(maxsplit=1) for line in cli.text("key", "whoami").splitlines())
    assert (fields["tenant"], fields["scopes"]) == ("default", "manage")
