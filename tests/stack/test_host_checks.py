"""What `up`, `doctor` and `make run` say of a host that lacks something."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sandlot_cli.stack.doctor.hardening import check_hardening
from sandlot_cli.stack.host import packages
from sandlot_cli.stack.host.ports import free_port
from sandlot_worker.microvm.guest_image.tools import DEBIAN_KEYRING
from sandlot_worker.microvm.host.programs import run_program
from tests.prebuilt import use_prebuilt_data
from tests.stacks import Stack, eventually, settings_on

CHECKOUT = Path(__file__).parents[2]
# What conda-forge's Python 3.12 lacks.
LIKE_CONDA = """
import fcntl, os, signal
del os.memfd_create, os.pidfd_open, os.P_PIDFD, signal.pidfd_send_signal
del fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE
"""
CPU = "sys/devices/system/cpu"
HUGE_PAGES = "sys/module/kvm/parameters/nx_huge_pages"
HARDENED = {
    f"{CPU}/smt/active": "0",
    f"{CPU}/vulnerabilities/mds": "Mitigation: Clear CPU buffers; SMT disabled",
    "sys/kernel/mm/ksm/run": "0",
    "proc/swaps": "Filename Type Size Used Priority",
    "proc/sys/kernel/osrelease": "6.1.0-37-amd64",
    "proc/cmdline": "ro console=ttyS0 quiet",
    HUGE_PAGES: "never",
}


@pytest.mark.parametrize("command", ["up", "doctor", "down", "serve worker", "admin workers"])
def test_a_python_without_linuxs_calls_is_refused_in_one_line(command):
    program = f"{LIKE_CONDA}\nfrom sandlot_cli.main import main\nmain()"
    with Stack(command=[sys.executable, "-c", program]) as stack:
        stack.environ |= {"SANDLOT_DATA_DIR": str(stack.data_dir), "SANDLOT_LISTEN": "127.0.0.1:0"}
        (line,) = stack.cli(*command.split(), check=False).stderr.splitlines()
        assert "memfd_create" in line and "venv" in line


def test_with_only_an_old_python_make_says_so_in_one_line_and_installs_nothing(tmp_path):
    (tmp_path / "scripts").mkdir()
    script = (CHECKOUT / "scripts/setup-venv").read_text()
    setup = tmp_path / "scripts/setup-venv"
    setup.write_text(script.replace("/usr/bin/python3", str(tmp_path / "python3")))
    stand_ins = {"python3": 'case "$2" in *version_info*) exit 1;; esac', "apt-get": "echo apt >&2"}
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("dirname", "cat", "cksum", "id", "env"):
        (tmp_path / name).symlink_to(shutil.which(name))
    (tmp_path / "services/api/console_build").mkdir(parents=True)
    for name in ("pyproject.toml", "constraints.txt", "services/api/console_build/package.json"):
        (tmp_path / name).touch()
    ended = subprocess.run(["/bin/sh", setup], env={"PATH": tmp_path}, capture_output=True)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1 and b"Python 3.11 or later" in line


def test_what_apt_cannot_bring_is_named_in_one_line(tmp_path, monkeypatch):
    """With the real apt, and sources that have lz4 but no nats-server, as Ubuntu 22.04's."""
    for folder in ("source", "lists/partial", "none"):
        (tmp_path / folder).mkdir(parents=True)
    package = "Package: lz4\nVersion: 1\nArchitecture: all\nFilename: lz4.deb\nSize: 1\n"
    (tmp_path / "source/Packages").write_text(package)
    (tmp_path / "sources.list").write_text(f"deb [trusted=yes] copy:{tmp_path}/source ./\n")
    (tmp_path / "status").touch()
    places = {"Etc::sourcelist": "sources.list", "State::status": "status", "Cache": "none"}
    places |= {"State::lists": "lists", "Etc::sourceparts": "none", "Etc::parts": "none"}
    lines = [f'Dir::{name} "{tmp_path / place}";' for name, place in places.items()]
    (tmp_path / "apt.conf").write_text("\n".join([*lines, 'APT::Sandbox::User "root";']))
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    # Before its first update, apt knows no package at all.
    assert packages.manual_steps(["lz4", "nats-server"]) is None
    run_program("apt-get", "update")
    assert packages.manual_steps(["lz4"]) is None

    old_keys = tmp_path / "old.gpg"
    old_keys.write_bytes(Path(DEBIAN_KEYRING).read_bytes().replace(b"bookworm", b"bullseye"))
    (line,) = packages.manual_steps(["lz4", "nats-server"], old_keys).splitlines()
    assert "nats-server" in line and "debian-archive-keyring" in line and "lz4" not in line


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, "ok SMT, KSM and swap are off"),
        ({f"{CPU}/smt/active": "1"}, "nosmt"),
        ({"sys/kernel/mm/ksm/run": "1"}, "KSM is on"),
        ({"proc/swaps": "Filename\n/swapfile file 1024 0 -2"}, "swapoff"),
        ({f"{CPU}/vulnerabilities/mds": "Vulnerable; SMT disabled"}, "no mitigation for mds"),
        ({"proc/sys/kernel/osrelease": "6.12.38+deb13-amd64", HUGE_PAGES: "N"}, "on Linux 6.12"),
        ({"proc/cmdline": "ro console=ttyS0"}, "quiet loglevel=1"),
        ({HUGE_PAGES: "Y"}, "cgroup_favordynmods=true"),
        ({HUGE_PAGES: "Y", "sys/fs/cgroup/cgroup.controllers": "cpu"}, "remount,favordynmods"),
        ({HUGE_PAGES: "N", f"{CPU}/vulnerabilities/itlb_multihit": "Not affected"}, "=never"),
        ({HUGE_PAGES: "Y", "proc/mounts": "none /sys/fs/cgroup cgroup2 favordynmods"}, "ok SMT"),
    ],
)
def test_each_departure_from_firecrackers_advice_is_reported(tmp_path, changes, said):
    for name, text in (HARDENED | changes).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    (finding,) = check_hardening(tmp_path)
    assert said in " ".join(finding)


def problems(stack):
    doctor = stack.cli("doctor", "--data-dir", stack.data_dir, check=False)
    return "\n".join(line for line in doctor.stdout.splitlines() if line.startswith("problem"))


def test_doctor_notices_a_full_disk():
    with Stack(listen="127.0.0.1:0") as stack:
        assert not problems(stack)
        stack.data_dir.mkdir()
        run_program("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", stack.data_dir)
        try:
            assert f"the disk is full: 0.0 GiB free for {stack.data_dir}" in problems(stack)
        finally:
            run_program("umount", stack.data_dir)


def test_with_the_store_down_up_starts_and_doctor_says_so(servers):
    with Stack(**settings_on(servers), store_url="s3://bucket", listen="127.0.0.1:0") as stack:
        stack.environ |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
            "AWS_ACCESS_KEY_ID": "id",
            "AWS_SECRET_ACCESS_KEY": "secret",
        }
        assert "cannot use the store s3://bucket" in problems(stack)
        use_prebuilt_data(stack)
        stack.up()

        @eventually
        def is_noticed():
            said = problems(stack)
            assert "the snapshotter cannot use the store" in said
            assert "the stack runs, but no worker is healthy" in said

        is_noticed()
        assert "already running" in stack.up().stdout
