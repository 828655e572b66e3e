"""Who can read what: a Sandlot in a closed home, and folders that were made too open."""

import os
import shutil
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest

import sandlot_api
from sandlot_cli.stack.host.processes import API_USER, SCHEDULER_USER
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_worker.microvm.guest_image.cache import Cache
from tests.prebuilt import use_prebuilt_data
from tests.stack.test_refusals import refusal
from tests.stacks import Stack, settings_on
from tests.support import DIRECT


@pytest.fixture
def in_closed_home(servers):
    """Its interpreter, its venv and the api's package lie in a folder of mode 0700."""
    with Stack(**settings_on(servers)) as stack:
        venv = stack.folder / "venv"
        make = [sys.executable, "-m", "venv", "--copies", "--without-pip", venv]
        subprocess.run(make, check=True, umask=0o022)
        (site_packages,) = venv.glob("lib/*/site-packages")
        borrow = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
        (site_packages / "borrowed.pth").write_text(borrow)
        shutil.copytree(Path(sandlot_api.__file__).parent, site_packages / "sandlot_api")
        stack.command = [venv / "bin/python", "-m", "sandlot_cli"]
        use_prebuilt_data(stack)
        yield stack, site_packages


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_services_run_unprivileged_and_see_nothing_else_of_the_home(in_closed_home):
    stack, site_packages = in_closed_home
    (stack.folder / "diary").write_text("private")
    # As pip makes a user's own.
    site_packages.chmod(0o700)
    premade = [stack.data_dir / each for each in ("", "logs", "secrets", "snapshots", "worker")]
    for folder in premade:
        folder.chmod(0o777)
    place = ("--data-dir", stack.data_dir, "--listen", "127.0.0.1:0", "--pool", 0)
    stack.cli("up", "--detach", *place, umask=0)

    for name, user in (("api", API_USER), ("scheduler", SCHEDULER_USER)):
        process = Path(f"/proc/{stack.pid(name)}")
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        assert status["Uid"].split() == [str(user.uid)] * 4
        assert not status["Groups"].strip() and not int(status["CapPrm"], 16)
        assert os.listdir(f"{process}/root{stack.folder}") == ["venv"]
    assert mode_of(stack.folder) == 0o700
    assert httpx.get(Runtime(stack.data_dir).summary().url, **DIRECT).status_code == 200
    assert stack.cli("run", "--", "echo", "hi").stdout == "hi\n"

    assert [mode_of(each) for each in premade] == [0o711, 0o700, 0o700, 0o700, 0o700]
    made = [*stack.data_dir.glob("*/*"), *Runtime(stack.data_dir).path.glob("*")]
    assert not [each for each in made if mode_of(each) & stat.S_IWOTH]


def test_code_that_no_other_user_can_read_is_named(in_closed_home):
    stack, site_packages = in_closed_home
    (site_packages / "sandlot_api/main.py").chmod(0o600)
    message = refusal(stack, "up", "--listen", "127.0.0.1:0")
    assert f"chmod -R a+rX {site_packages}`" in message


def test_a_cache_that_all_could_write_is_closed_unless_it_is_shared_on_purpose(tmp_path):
    for given, left in ((0o777, 0o755), (0o1777, 0o1777)):
        tmp_path.chmod(given)
        Cache(tmp_path / "guest")
        assert mode_of(tmp_path) == left


def test_an_invitation_that_is_saved_to_a_file_is_closed_to_others(tmp_path):
    (saved := tmp_path / "invitation").touch(0o644)
    program = "from sandlot_cli.deploy.invitation import *; print_invitation('text')"
    with saved.open("w") as file:
        subprocess.run([sys.executable, "-c", program], stdout=file, check=True)
    assert (saved.read_text(), mode_of(saved)) == ("text\n", 0o600)
