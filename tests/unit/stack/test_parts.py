"""The launcher's parts that need no running stack."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sandlot_cli.errors import CliError
from sandlot_cli.stack.host import packages, prepare
from sandlot_cli.stack.host.processes import Process
from sandlot_cli.stack.progress import Progress
from sandlot_cli.stack.state import logs
from sandlot_shared.runtime.processes import ProcessId, boot_id
from tests.stacks import eventually


def test_a_log_stays_bounded_under_a_writer_that_keeps_it_open(tmp_path):
    path = tmp_path / "api.log"
    with path.open("ab", buffering=0) as writer:
        writer.write(b"old" * 100 + b"0123456789")
        logs.rotate(path, limit_bytes=10)
        writer.write(b"new")
        logs.rotate(path, limit_bytes=10)
    assert path.read_bytes() == b"new"
    assert (tmp_path / "api.log.1").read_bytes() == b"0123456789"


def test_only_the_recorded_process_is_stopped_and_a_stubborn_one_is_killed():
    script = "trap '' TERM; echo ready; exec sleep 600"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        Process("earlier owner of the pid", child.pid, ProcessId(child.pid, 0, boot_id())).stop(0.2)
        survived = child.poll() is None
        Process.of("stubborn", child.pid).stop(0.2)
    assert survived
    assert child.returncode == -9


def test_a_process_is_stopped_although_its_first_thread_has_ended():
    script = (
        "import ctypes, threading, time\n"
        "threading.Thread(target=time.sleep, args=[60]).start()\n"
        "ctypes.CDLL(None).pthread_exit(None)"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as child:
        process = Process.of("lingering", child.pid)

        @eventually
        def first_thread_ended():
            assert "zombie" in Path(f"/proc/{child.pid}/status").read_text()

        first_thread_ended()
        process.stop(10)
    assert child.returncode == -signal.SIGTERM


def test_missing_packages_are_named_and_not_installed_unasked():
    needs = {"sh": "dash", "no-such-program": "one", "/no/such/file": "two", "/etc": "base-files"}
    with pytest.raises(CliError, match=r"missing: one, two\. Run `sandlot up --install-deps`"):
        prepare.ensure_packages(packages.absent(needs), False, Progress())
