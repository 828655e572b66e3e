"""What the released code stored in clear is encrypted in the background, and still wakes."""

import sys
import tempfile
from pathlib import Path

import pytest

from sandlot import Sandbox
from scripts.past_commits import RELEASED, python_at
from tests.snapshots.test_encryption import SECRET, readable
from tests.snapshots.workspace import empty_layer_cache, stored_files
from tests.stacks import Stack, eventually

pytestmark = pytest.mark.soak_only


@pytest.fixture
def crash_points():
    """Open to all: the scheduler has a uid of its own."""
    with tempfile.TemporaryDirectory(prefix="sandlot-crash-points-") as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


def test_the_store_is_encrypted_although_the_snapshotter_crashes(crash_points):
    with (
        python_at(RELEASED) as python,
        Stack(command=[python, "-P", "-m", "sandlot_cli"], crash_points_dir=crash_points) as stack,
    ):
        stack.up()
        stack.cli("create", "--name", "sleeper", "--env", f"TOKEN={SECRET}")
        stack.cli("exec", "sleeper", "--", "sh", "-c", 'echo "$TOKEN" > /dev/shm/note')
        stack.cli("snapshot", "sleeper", "--name", "early")
        stack.cli("exec", "sleeper", "--", "sh", "-c", "echo late >> /dev/shm/note")
        stack.cli("suspend", "sleeper")
        stack.down()
        assert readable(stored_files(stack))

        stack.command = [sys.executable, "-m", "sandlot_cli"]
        (crash_points / "snapshotter.encrypt.after_manifest").touch()
        stack.up()

        @eventually
        def nothing_is_left():
            assert stack.cli("admin", "encryption-status").stdout == "Layers left to encrypt: 0.\n"

        nothing_is_left()
        assert not list(crash_points.iterdir())
        assert not readable(stored_files(stack))
        assert {path.suffix or path.name for path in stored_files(stack)} == {".enc", "manifest"}
        empty_layer_cache(stack, "ly*")
        with stack.client() as client:
            sleeper = Sandbox.get("sleeper", client=client)
            assert sleeper.run("cat /dev/shm/note").stdout == f"{SECRET}\nlate\n"
            sleeper.rollback("early")
            assert sleeper.run("cat /dev/shm/note").stdout == f"{SECRET}\n"
