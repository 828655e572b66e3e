"""Which of two stacks the local connection file names."""

import os

import pytest

from sandlot.connection import find_connection, local_stack_file
from sandlot_cli.stack.host.processes import Process
from sandlot_cli.stack.state import discovery
from sandlot_cli.stack.state.runtime import Roster, Runtime


@pytest.fixture
def two_stacks(tmp_path, monkeypatch):
    """The records of two stacks, both supervised by this process."""
    for name in ("SUDO_UID", "SANDLOT_URL", "SANDLOT_API_KEY", "SANDLOT_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    folders = [tmp_path / "first", tmp_path / "second"]
    for runtime in map(Runtime, folders):
        runtime.create()
        runtime.write_roster(Roster(Process.of("supervisor", os.getpid()), [], {}))
    yield [
        discovery.LocalStack(url=f"http://{each.name}", api_key=each.name, data_dir=str(each))
        for each in folders
    ]
    for runtime in map(Runtime, folders):
        runtime.remove()


def test_a_second_stack_leaves_the_local_file_to_a_running_first(two_stacks, tmp_path):
    first, second = two_stacks
    assert discovery.publish(first)
    assert not discovery.publish(second)
    assert discovery.find(tmp_path / "second") == second
    discovery.withdraw(tmp_path / "second")
    assert find_connection().api_key == "first"

    Runtime(tmp_path / "first").remove()
    assert discovery.publish(second)
    assert discovery.data_dir_in_use(None) == tmp_path / "second"
    discovery.withdraw(tmp_path / "second")
    assert not local_stack_file().exists()
