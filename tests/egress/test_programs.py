"""Real programs work through the gateway with no set-up, and the CLI explains what did not."""

import hashlib
import io
import json
import re
import subprocess
import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from sandlot import InvalidRequestError, NetworkPolicy, Sandbox
from scripts.tools import ensure_tool
from tests.egress.conftest import Box
from tests.egress.site import GIT_LOGIN
from tests.support import soak_only


@pytest.fixture
def box(api):
    """Straight from the template."""
    return Box(api, api.create(network={"allow": ["allowed.test"]}))


def put_files(box, files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", dereference=True) as tar:
        for name, path in files.items():
            tar.add(path, name)
    box.put("/tmp/files.tar", buffer.getvalue())
    box.sh("tar xf /tmp/files.tar")


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_curl_passes_bodies_untouched(box, version):
    digest = box.sh("head -c 3M /dev/urandom > blob; sha256sum < blob").split()[0]
    # One curl for all three, which then reads its root certificates once.
    options = f"-fsS --http{version} -w %{{http_version}},"
    upload = f"{options} -T blob https://allowed.test/up"
    chunked = "-H 'Transfer-Encoding: chunked'"
    download = f"{options} -o big https://allowed.test/big/8"
    used = box.sh(f"curl {upload} -o plain --next {upload} {chunked} -o chunked --next {download}")
    assert used == f"{version}," * 3
    for answer in ("plain", "chunked"):
        assert json.loads(box.sh(f"cat {answer}"))["body"] == digest
    expected = hashlib.sha256(bytes(range(256)) * 4096 * 8).hexdigest()
    assert box.sh("sha256sum big").startswith(expected)


def test_git_clones_and_pushes_with_a_secret_that_it_never_sees(api, box, internet):
    origin = internet.folder / "git" / "repo.git"
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", origin], check=True)
    clone = "GIT_TERMINAL_PROMPT=0 git clone -q https://allowed.test/git/repo.git"
    assert api.run(box.id, clone)["exit_code"] != 0

    user, token = GIT_LOGIN
    api.put("/v1/secrets/git", json={"value": token}).raise_for_status()
    rule = {"host": "allowed.test", "secret": "git", "basic_user": user}
    box.set_network(allow=["allowed.test"], inject=[rule])
    box.sh(
        f"{clone} one && cd one && head -c 2M /dev/urandom > blob && git add blob"
        " && git -c user.name=a -c user.email=a@a.test commit -qm a && git push -q origin HEAD:main"
    )
    box.sh(f"{clone} two && cmp one/blob two/blob")


@pytest.mark.parametrize("pip", ["pip", soak_only("sudo pip")])
def test_pip_installs_and_puts_scripts_on_the_path(box, pip):
    box.sh(f"{pip} install -q --no-compile --index-url https://allowed.test/simple tiny")
    assert box.sh(None, argv=["tiny"]) == "42"


def test_each_variable_passes_sudo_and_names_a_file_that_has_the_gateways_root(box):
    root = box.sh("cat /usr/local/share/ca-certificates/sandlot.crt")
    assert "CERTIFICATE" in root
    names = "SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS"
    for path in set(box.sh(f"sudo printenv {names}").split()):
        assert root in box.sh(f"tail -c 4K {path}")


@pytest.mark.soak_only
def test_python_clients_that_bring_their_own_roots_trust_the_gateway(box):
    names = ("requests", "urllib3", "idna", "certifi", "httpx", "httpcore", "h11")
    put_files(box, {name: Path(find_spec(name).origin).parent for name in names})
    program = (
        "import httpx, requests, urllib.request; url = 'https://allowed.test/'; print("
        "httpx.get(url).status_code, requests.get(url).status_code,"
        "urllib.request.urlopen(url).status)"
    )
    assert box.sh("python3 -W ignore", stdin=program) == "200 200 200"


@pytest.mark.soak_only
def test_node_trusts_the_gateway(box):
    node = ensure_tool("node")
    libraries = map(
        Path, re.findall(r"=> (\S+)", subprocess.check_output(["ldd", node], text=True))
    )
    box.put("/opt/bin/node", node.read_bytes())
    for each in libraries:
        if each.is_relative_to(node.parent.parent):
            box.put(f"/opt/lib/{each.name}", each.read_bytes())
    box.sh("chmod +x /opt/bin/node", user="root")
    program = (
        "require('https').get('https://allowed.test/', r => console.log(r.resume().statusCode))"
    )
    assert box.sh("/opt/bin/node", stdin=program) == "200"


def test_the_cli_says_what_to_allow(stack):
    fetch = ("curl", "-fsS", "https://allowed.test/")
    denied = stack.cli("run", "--", *fetch, check=False)
    assert denied.returncode == 6
    assert "denied allowed.test: the network mode is none" in denied.stderr
    assert "add --allow allowed.test" in denied.stderr
    assert "allowed.test" in stack.cli("run", "--allow", "allowed.test", "--", *fetch).stdout
    mistyped = stack.cli("run", "--allow", "*allowed.test", "--", "true", check=False)
    assert mistyped.returncode == 125 and "wildcard" in mistyped.stderr

    stack.cli("secret", "set", "token", input="s3cret\r\n")
    assert "token" in stack.cli("secret", "ls").stdout
    rule = "host=other.test,secret=token,prefix=Bearer "
    stack.cli("create", "--name", "net", "--allow", "other.test", "--inject", rule)
    fetch = ("exec", "net", "curl", "-fsS", "http://other.test:8080/")
    remedy = stack.cli(*fetch, check=False).stderr.rpartition("run: sandlot ")[2].split()
    assert remedy == ["network", "net", "--add", "--allow", "other.test:8080"]
    policy = json.loads(stack.cli(*remedy, "--json").stdout)
    assert policy["allow"] == ["other.test", "other.test:8080"] and policy["inject"]
    stack.cli(*fetch)
    assert "egress.denied" in stack.cli("events", "net").stdout
    stack.cli("rm", "net")
    stack.cli("secret", "rm", "token")


def test_the_sdk_sets_a_policy_and_reports_denials(stack):
    with stack.client() as client, Sandbox.create(client=client, network={"mode": "none"}) as box:
        (denial,) = box.run("getent hosts other.test").denied
        box.set_network(NetworkPolicy(allow=(denial.allow,)))
        assert box.run("getent hosts other.test").ok
        assert box.info().network == {"mode": "allowlist", "allow": ["other.test"]}
        with pytest.raises(InvalidRequestError, match=r"allow\[0\].*port"):
            box.set_network({"allow": ["other.test:0"]})
