import socket
import time

import pytest

from sandlot_guest.protocol import AGENT_PORT, GUEST_ADDRESS, HOST_ADDRESS
from sandlot_shared.protocol.calls import Exit
from sandlot_shared.protocol.wire import DEFAULT_DISK_MIB
from tests.support import count


@pytest.mark.soak
async def test_venv_works_and_pip_is_at_hand(guest):
    # Only a soak installs pip there: an emulated CPU takes over a minute to compile it.
    await guest.sh(f"python -m venv {count(ci='--without-pip', soak='')} env")
    pip = count(ci="env/bin/python -m ensurepip", soak="env/bin/pip")
    assert (await guest.sh(f"{pip} --version")).startswith("pip ")
    assert await guest.sh("env/bin/python -c 'import sys; print(sys.prefix)'") == "/home/user/env"


async def test_git_and_curl_work(guest):
    commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first"
    assert await guest.sh(f"git init -q r && cd r && {commit} && git log --format=%s") == "first"
    assert "CERTIFICATE" in await guest.sh(
        "curl -sr 0-99 file:///etc/ssl/certs/ca-certificates.crt"
    )


async def test_the_filesystem_fills_the_disk(guest):
    assert int(await guest.sh("df --output=size -m / | tail -1")) > DEFAULT_DISK_MIB * 0.95


async def test_nothing_of_the_build_host_is_inside(guest):
    assert await guest.sh("cat /etc/resolv.conf") == f"nameserver {HOST_ADDRESS}"
    assert socket.gethostname() not in (await guest.sh("cat /etc/hostname")).split()
    assert await guest.sh("ls -A /usr/local/share/ca-certificates") == ""


async def test_prepare_gives_a_new_identity_and_keeps_the_users_hosts(guest):
    await guest.sh("echo $(hostname -i) mine >> /etc/hosts", user="root")
    await guest.agent.prepare("a-rather-long-first-name")
    first_id = await guest.sh("cat /etc/machine-id")
    await guest.agent.prepare("second")
    assert await guest.sh("hostname; cat /etc/hostname") == "second\nsecond"
    assert await guest.sh("cat /etc/machine-id") != first_id
    assert await guest.sh("hostname -i") == GUEST_ADDRESS
    named = await guest.sh(f"awk '$1 == \"{GUEST_ADDRESS}\" {{print $2}}' /etc/hosts")
    assert named.split() == ["mine", "second"]
    result = await guest.run("sudo id -un")
    assert (result.stdout, result.stderr) == (b"root\n", b"")


async def test_prepare_leaves_a_huge_hosts_file_alone(guest):
    await guest.sh("cp /etc/hosts /root/hosts && truncate -s 2G /etc/hosts", user="root")
    await guest.agent.prepare("third")
    told = await guest.sh("hostname; stat -c %s /etc/hosts; cp /root/hosts /etc", user="root")
    assert told.split() == ["third", str(2 << 30)]


async def test_prepare_sets_the_clock(guest):
    await guest.sh("date -s 2001-01-01", user="root")
    before = int(time.time())
    await guest.agent.prepare(None)
    assert int(await guest.sh("date +%s")) >= before


async def test_the_agent_does_not_serve_the_guests_own_users(guest):
    result = await guest.run(f"cat </dev/tcp/{GUEST_ADDRESS}/{AGENT_PORT}", timeout_s=60)
    assert result.last.outcome == "exited"  # A connection that it served would stay open.


async def test_the_agent_needs_nothing_from_the_disk(own_guest):
    await own_guest.sh("rm /bin/bash /etc/passwd /usr/bin/python3*; kill -9 1", user="root")
    result = await own_guest.run("echo $0 $(id -u)")
    assert (result.stdout, result.last) == (b"/bin/sh 0\n", Exit("exited", 0))


async def test_an_idle_agent_never_wakes(own_guest):
    count = "grep ^voluntary_ctxt /proc/1/status | cut -f2"
    before, after = (
        await own_guest.sh(f"sleep 1; a=$({count}); sleep 2; echo $a $({count})")
    ).split()
    assert before == after
