"""The gateway's root reaches programs that get none of the agent's variables."""

import subprocess

import pytest

from sandlot_guest import certificates
from sandlot_guest.protocol import DEFAULTS_FILE, pack_defaults
from sandlot_shared.runtime import authority
from scripts.tools import ensure_tool

ROOT = authority.root_certificate(bytes(32))
OWN_FILE = "/usr/local/share/ca-certificates/sandlot.crt"
PASSWORD = ("-storepass", "changeit")


def keytool(*arguments):
    program = ensure_tool("java").with_name("keytool")
    return subprocess.check_output([program, *arguments], text=True, stderr=subprocess.DEVNULL)


def listed(store, folder, *options):
    (folder / "listed").write_bytes(store)
    return keytool("-list", "-rfc", "-keystore", folder / "listed", *options).replace("\r", "")


@pytest.fixture(scope="module")
def keystores(tmp_path_factory):
    """A keystore of one other root in each of the two formats that JDKs ship."""
    folder = tmp_path_factory.mktemp("keystores")
    (folder / "other").write_text(authority.root_certificate(b"other" * 8))
    unprotected = [
        f"-J-Dkeystore.pkcs12.{each}Algorithm=NONE" for each in ("certProtection", "mac")
    ]
    for kind, options in (("jks", []), ("pkcs12", unprotected)):
        place = ("-keystore", folder / kind, "-storetype", kind, *PASSWORD)
        keytool("-importcert", "-noprompt", "-file", folder / "other", *place, *options)
    return {kind: (folder / kind).read_bytes() for kind in ("jks", "pkcs12")}


async def test_jdks_get_the_root_in_both_formats(own_guest, keystores, tmp_path):
    places = {
        "/opt/java/openjdk/lib/security/cacerts": keystores["jks"],
        "/srv/named/lib/security/cacerts": keystores["jks"],
        "/home/user/jdk-21/lib/security/cacerts": keystores["pkcs12"],
    }
    usual, named, later = places
    for path in (usual, named):
        await own_guest.write(path.encode(), places[path], user="root")
    await own_guest.agent.trust(ROOT)
    defaults = pack_defaults([b"", b"", b"", b"JAVA_HOME=/srv/named"])
    await own_guest.write(DEFAULTS_FILE, defaults, user="root")
    # This one is installed later, by a command.
    await own_guest.write(b"download", places[later])
    await own_guest.sh(f"timeout 1 yes > /dev/null; install -D -m 640 download {later}")
    for path in places:
        text = listed(await own_guest.read(path.encode()), tmp_path, *PASSWORD)
        assert text.count("trustedCertEntry") == 2 and ROOT in text
    assert await own_guest.sh(f"stat -c '%U %a' {later}") == "user 640"


async def test_the_search_for_jdks_does_not_wait_for_a_stalled_mount(own_guest):
    """After a restore, a FUSE server may wait for the network, and the network for the agent."""
    script = """mkdir /opt/bucket; exec 3<> /dev/fuse
        mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 stalled /opt/bucket
        sleep infinity > /dev/null 2>&1 &"""
    await own_guest.sh(f"set -e; {script}", user="root")
    await own_guest.agent.trust(ROOT)
    assert await own_guest.sh(f"cat {OWN_FILE}") == ROOT.strip()


def test_a_keystore_gets_the_root_once_and_a_damaged_one_stays_as_it_is(keystores):
    for store in keystores.values():
        added = certificates.keystore_with(store, ROOT.encode())
        assert added != store and certificates.keystore_with(added, ROOT.encode()) == added
        for size in range(len(store)):
            assert certificates.keystore_with(store[:size], ROOT.encode()) == store[:size]


async def test_sessions_with_a_fresh_environment_trust_the_root(own_guest):
    await own_guest.sh("printf 'PIP_CERT=/mine' > /etc/environment", user="root")
    await own_guest.agent.trust(ROOT)
    # As for `ssh HOST CMD`, PAM alone sets this session's variables.
    show = "env -i /bin/su user -c 'printenv NODE_EXTRA_CA_CERTS PIP_CERT'"
    assert (await own_guest.sh(show, user="root")).split() == [OWN_FILE, "/mine"]
    assert await own_guest.sh("env -i sh -lc 'echo $NODE_EXTRA_CA_CERTS'") == OWN_FILE
    for roots in ("-CApath /etc/ssl/certs", "-CAfile /etc/ssl/certs/ca-certificates.crt"):
        await own_guest.sh(
            f"env -i openssl verify -no-CAfile -no-CApath -no-CAstore {roots} {OWN_FILE}"
        )
