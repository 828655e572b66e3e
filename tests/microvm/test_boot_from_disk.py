"""What a boot makes of the files that it finds on the disk."""

from sandlot_shared.runtime import authority
from tests.vm_fixtures import output_of

LEAVE_BEHIND = """set -e; cd /run
install -d -o user db; echo kept > db/settings
echo 7 | tee daemon.pid db/server.lock web.pid > /dev/null; chown user db/server.lock web.pid
touch unused.pid
perl -MSocket -e 'socket(S, AF_UNIX, SOCK_STREAM, 0); bind(S, pack_sockaddr_un("db/socket"))'
test -S db/socket
rm -r /etc/ssl/certs; sync
"""


async def test_run_keeps_all_but_stale_state_and_an_image_without_roots_gets_them(bench):
    machine = await bench.launch()
    await output_of(machine.agent, LEAVE_BEHIND, user="root")
    booted = await bench.wake(machine, await bench.capture(machine), memory=False)
    found = await output_of(booted.agent, "find /run ! -type d -printf '%P %u %s\\n' | sort")
    assert found.splitlines() == ["db/settings root 5", "unused.pid root 0", "web.pid user 0"]

    root = authority.root_certificate(bytes(32))
    await booted.agent.trust(root)
    bundle = await output_of(booted.agent, "cat $SSL_CERT_FILE")
    assert bundle.endswith(root.strip()) and bundle.count("BEGIN CERTIFICATE") > 100
