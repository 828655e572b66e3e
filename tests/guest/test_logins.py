"""A template's variables hold in every kind of shell."""

import shlex

import pytest

from sandlot_guest.protocol import DEFAULTS_FILE, pack_defaults

PATH = "/opt/my env/bin:/usr/bin:/bin"
AWKWARD = 'it\'s $(echo no) `echo no` \\ "ü"\nsecond'
SHOW = 'printf "%s|%s" "$PATH" "$AWKWARD"'


@pytest.fixture(scope="module", autouse=True)
async def template(guest):
    fields = ["", "", "", f"PATH={PATH}", f"AWKWARD={AWKWARD}", "not.a-name=1", "HOME=/tmp"]
    await guest.write(DEFAULTS_FILE, pack_defaults([f.encode() for f in fields]), user="root")


@pytest.mark.parametrize("shell", ["bash -c", "bash -lc", "sh -lc", "sudo su - user -c"])
async def test_a_shell_has_the_templates_variables(guest, shell):
    result = await guest.run(f"{shell} {shlex.quote(SHOW)}")
    assert (result.stdout.decode(), result.stderr) == (f"{PATH}|{AWKWARD}", b"")


async def test_a_calls_variables_win_in_a_login_shell(guest):
    given = {"PATH": "/given:/bin", "AWKWARD": ""}
    assert await guest.sh(None, argv=["bash", "-lc", SHOW], env=given) == "/given:/bin|"


async def test_a_login_keeps_its_own_home_and_the_images_scripts_add_to_path(guest):
    await guest.write(b"/etc/profile.d/tool.sh", b"PATH=/tool:$PATH\n", user="root")
    told = await guest.sh("sudo su - -c 'echo $HOME $PATH; rm /etc/profile.d/tool.sh'")
    assert told == f"/root /tool:{PATH}"


async def test_a_program_that_no_shell_started_has_hostname(guest):
    assert await guest.sh(None, argv=["printenv", "HOSTNAME"]) == await guest.sh("uname -n")
