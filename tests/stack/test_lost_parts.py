"""A data folder that has lost a part is refused, and whole again once the part is back."""

import subprocess
from contextlib import contextmanager

import pytest

from sandlot import Sandbox
from sandlot_shared.runtime import keys
from tests.stack.test_refusals import refusal


@pytest.fixture(scope="module")
def stopped(start_stack):
    """With a suspended sandbox, named `box`, that has a variable."""
    stack = start_stack(private_servers=True)
    with stack.client() as client:
        Sandbox.create(client=client, name="box", env={"WORD": "sealed"})
        client.secrets.put("token", "value")
    stack.down()
    stack.environ["SANDLOT_LISTEN"] = "127.0.0.1:0"
    return stack


@contextmanager
def set_aside(stack, part):
    path, aside = stack.data_dir / part, stack.folder / "aside"
    path.rename(aside)
    try:
        yield path
    finally:
        aside.replace(path)


@pytest.mark.parametrize("part", ["secrets/encryption.key", "postgres", "snapshots"])
def test_a_missing_part_is_named_and_not_made_anew(stopped, part):
    with set_aside(stopped, part) as path:
        assert f"{path} is missing" in refusal(stopped, "up")
        assert not path.exists()
        doctor = stopped.cli("doctor", "--data-dir", stopped.data_dir, check=False)
        assert f"problem  {path} is missing" in doctor.stdout


@pytest.mark.parametrize("part", ["postgres", "snapshots"])
def test_a_mount_point_without_its_disk_is_named(stopped, part):
    with set_aside(stopped, part) as path:
        path.mkdir()
        assert f"{path} is missing or empty" in refusal(stopped, "up")


def test_a_wrong_key_is_refused_and_the_right_one_gives_all_back(stopped):
    with set_aside(stopped, "secrets/encryption.key") as path:
        keys.write_key(path, keys.new_key())
        assert f"{path} is not the encryption key" in refusal(stopped, "up", "--detach")
    stopped.up()
    assert stopped.cli("exec", "box", "printenv", "WORD").stdout == "sealed\n"

    keys.write_key(wrong := stopped.folder / "wrong.key", keys.new_key())
    for name in ("api", "scheduler"):
        environ = stopped.environ_of(name) | {"SANDLOT_ENCRYPTION_KEY_FILE": str(wrong)}
        argv = [*stopped.command, "serve", name]
        ended = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=120)
        assert ended.returncode == 1
        assert f"{wrong} is not the encryption key" in ended.stderr
    stopped.down()


def test_a_key_that_is_lost_for_good_costs_only_what_it_sealed(stopped):
    (stopped.data_dir / "secrets/encryption.key").unlink()
    assert ":token" in stopped.up("--discard-secrets").stderr
    with stopped.client() as client:
        assert Sandbox.get("box", client=client).run("echo awake").stdout == "awake\n"
        assert not client.secrets.list()
