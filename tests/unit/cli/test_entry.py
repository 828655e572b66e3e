"""What needs no server: parsing, imports and messages."""

import subprocess
import sys
from importlib.metadata import version

import pytest

from sandlot_cli.command_line import mark_command
from sandlot_cli.main import RUNNERS, SANDBOX_COMMANDS, build_app

LINUX_ONLY = {
    *("sandlot_api", "sandlot_scheduler", "sandlot_worker", "sandlot_guest"),
    *("sandlot_cli.stack", "sandlot_cli.admin"),
    *("asyncpg", "litestar", "nacl", "nats", "opentelemetry", "structlog", "uvicorn", "uvloop"),
}


def test_client_commands_help_and_typos_import_no_server_code(offline):
    lines = [["--help"], ["--version"], ["lss"], ["--bad"], ["ls"], ["run", "true"]]
    lines += [[name, "--help"] for name in SANDBOX_COMMANDS]
    script = f"""
import contextlib, sys
from sandlot_cli.main import main
for line in {lines}:
    with contextlib.suppress(SystemExit):
        main(line)
print(*sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=offline.environment)
    modules = set(output.decode().splitlines()[-1].split())
    assert "sandlot_cli.commands.run" in modules
    assert not modules & LINUX_ONLY
    shared = {".".join(e.split(".")[1:3]) for e in modules if e.startswith("sandlot_shared.")}
    # The two runtime modules import only the standard library.
    assert shared == {"protocol", "protocol.wire", "runtime", "runtime.redaction", "runtime.tar"}


def test_version(offline):
    assert offline.text("--version").strip() == version("sandlot")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["ls"], 1, "sandlot up"),
        (["lss"], 2, "did you mean `ls`"),
        (["ls", "--state", "asleep"], 2, "--state"),
        (["rm"], 1, "at least one"),
        (["rm", "-m", "a=1", "-m", "a=2"], 1, "two values"),
        (["snapshot", "rm"], 1, "at least one snapshot"),
        (["operation", "cancel"], 1, "at least one operation"),
        (["operation", "ls", "--kind", "bake"], 2, "--kind"),
        (["snapshot", "box", "--ttl", "soon"], 1, "--ttl soon"),
        (["fork", "box", "-n", "101"], 2, "100"),
        (["update", "box"], 1, "something to change"),
        (["create", "--idle-timeout", "0"], 1, "--idle-timeout 0"),
        (["create", "--no-memory"], 1, "--snapshot"),
        (["cp", "a", "b"], 1, "SANDBOX:PATH"),
        (["run"], 125, "name a command"),
        (["run", "--cpu", "2", "--", "true"], 125, "--cpus"),
        (["run", "-e", "NOT_SET_HERE", "true"], 125, "NOT_SET_HERE"),
        (["run", "--copy-in", "absent", "true"], 125, "absent: No such file"),
        (["run", "--copy-out", "a:absent/a", "true"], 125, "absent: no such folder"),
    ],
)
def test_a_mistake_is_one_line(offline, arguments, code, words):
    assert words in offline.error(*arguments, code=code)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("exec box ls -h", "box -- ls -h"),
        ("exec -i -e A=1 box cat -u", "-i -e A=1 box -- cat -u"),
        ("exec -ie A=1 box cat", "-ie A=1 box -- cat"),
        ("exec -uroot box --cwd=/ git log -- a", "-uroot box --cwd=/ -- git log -- a"),
        ("exec -d --keep-awake box ls -d", "-d --keep-awake box -- ls -d"),
        ("run --no-auto-wake --idle-timeout 1h ls", "--no-auto-wake --idle-timeout 1h -- ls"),
        ("exec box -- ls --help", "box -- ls --help"),
        ("run --keep --cpus 2 python3 --version", "--keep --cpus 2 -- python3 --version"),
        ("run --help", "--help"),
    ],
)
def test_the_command_begins_at_the_first_word_that_is_not_ours(typed, meant):
    name, *tokens = typed.split()
    assert mark_command(build_app()[name], tokens, RUNNERS[name]) == meant.split()
