"""Sandlot installed outside the checkout, as a user would install it."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from sandlot_cli.stack.host.processes import API_USER
from tests.prebuilt import use_prebuilt_data
from tests.stacks import Stack
from tests.support import soak_only

CHECKOUT = Path(__file__).parents[2]
GIT = ["git", "-c", "commit.gpgsign=false"]
AUTHOR = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
SERVICES = ", ".join(
    f"sandlot_{each}.main" for each in ("api", "cli", "scheduler", "snapshotter", "worker")
)


def run(*argv, **options):
    result = subprocess.run(argv, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def as_git_url(source):
    run(*GIT, "init", source)
    run(*GIT, "add", "--all", cwd=source)
    run(*GIT, *AUTHOR, "commit", "--message", "All", cwd=source)
    return f"git+file://{source}"


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="sandlot-install-") as path:
        yield Path(path)


@pytest.mark.parametrize(("package", "mode"), [(as_wheel, 0o755), soak_only(as_git_url, 0o700)])
def test_an_installed_sandlot_runs_a_command(folder, package, mode):
    folder.chmod(mode)
    # A copy, so that changes that are not committed yet are tested too.
    source = folder / "source"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    venv = folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    options = ["--constraint", source / "constraints.txt"]
    if package is as_git_url:
        # The wheel's test shows that the dependencies are complete. This one borrows them.
        (site_packages,) = venv.glob("lib/*/site-packages")
        (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        options = ["--no-deps", "--ignore-installed"]
    run(*pip, "install", "--no-compile", *options, package(source), umask=0o022)
    shutil.rmtree(source)
    # Compiles what the services import, which is a small part of what pip would.
    run(venv / "bin/python", "-I", "-c", f"import {SERVICES}", umask=0o022)

    with Stack(command=[venv / "bin/sandlot"]) as stack:
        if package is as_git_url:
            use_prebuilt_data(stack)
        stack.up("--install-deps")
        assert stack.cli("run", "--", "uname", "-a").stdout.startswith("Linux ")
        assert Path(f"/proc/{stack.pid('api')}").stat().st_uid == API_USER.uid
        stack.down()
