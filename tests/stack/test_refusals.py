"""What the launcher refuses, with a reason and without harm."""

import json
import socket
import subprocess
import sys

import pytest

from sandlot_cli.stack.host.ports import free_port
from tests.prebuilt import use_prebuilt_data
from tests.stacks import Stack, footprint


@pytest.fixture
def unstarted():
    with Stack() as stack:
        yield stack


def refusal(stack, command, *arguments):
    result = stack.cli(command, "--data-dir", stack.data_dir, *arguments, check=False)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert not footprint(stack.data_dir)
    return result.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "named"),
    [
        (["--listen", "7900"], {}, "HOST:PORT"),
        (["--listen", "127.0.0.1:70000"], {}, "HOST:PORT"),
        (["--pool=-1"], {}, "--pool"),
        ([], {"SANDLOT_WORKER_SLOTS": "many"}, "SANDLOT_WORKER_SLOTS"),
        ([], {"SANDLOT_NATS_CREDENTIALS_FILE": "x.creds"}, "SANDLOT_NATS_URL"),
    ],
)
def test_a_bad_setting_is_named(unstarted, arguments, variables, named):
    unstarted.environ |= variables
    assert named in refusal(unstarted, "up", *arguments)
    assert not unstarted.data_dir.exists()


def test_a_busy_port_is_named(unstarted):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        assert f"{address}: Address already in use" in refusal(unstarted, "up", "--listen", address)
        unstarted.environ["SANDLOT_LISTEN"] = address
        assert (
            address in unstarted.cli("doctor", "--data-dir", unstarted.data_dir, check=False).stdout
        )


def test_outside_servers_that_do_not_admit_us_are_named(unstarted, servers):
    unstarted.environ |= {
        "SANDLOT_NATS_URL": servers.nats_url,
        "SANDLOT_DATABASE_URL": f"postgresql://sandlot:secret@127.0.0.1:{free_port()}/sandlot",
        "SANDLOT_LISTEN": "127.0.0.1:0",
    }
    use_prebuilt_data(unstarted)
    assert "SANDLOT_NATS_URL" in refusal(unstarted, "up")
    unstarted.environ["SANDLOT_NATS_ACCOUNT_SEED_FILE"] = str(servers.account_seed_file)
    message = refusal(unstarted, "up")
    assert "SANDLOT_DATABASE_URL" in message
    assert "secret" not in message


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("thesis.txt", "years of work", "Sandlot data folder"),
        ("sandlot-data.json", json.dumps({"version": 2}), "newer Sandlot"),
    ],
)
def test_a_folder_that_is_not_ours_is_neither_used_nor_purged(unstarted, name, content, reason):
    unstarted.data_dir.mkdir()
    file = unstarted.data_dir / name
    file.write_text(content)
    assert reason in refusal(unstarted, "up")
    assert reason in refusal(unstarted, "down", "--purge")
    assert list(unstarted.data_dir.iterdir()) == [file]
    assert file.read_text() == content
    file.unlink()


@pytest.mark.parametrize("command", ["status", "env"])
def test_without_a_stack_the_way_to_start_one_is_named(unstarted, command):
    assert "sandlot up" in refusal(unstarted, command)


def test_on_macos_up_asks_for_linux_and_loads_no_server_code():
    program = """
import sys
from sandlot_cli.main import main
for name in "asyncpg nats nacl structlog sandlot_api sandlot_scheduler sandlot_worker".split():
    sys.modules[name] = None
import sandlot_cli.stack.commands
sys.platform, sys.argv = "darwin", ["sandlot", "up"]
main()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 1
    assert "needs Linux" in result.stderr
