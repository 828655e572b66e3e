"""BuildKit's steps, and its own downloads, go through the gateway under the build's policy."""

import hashlib
import subprocess

from sandlot import Sandbox
from tests.egress.site import GIT_LOGIN, MIB

# dockerd gives a TLS handshake 10 s, which a busy host can miss. git and curl have no such limit.
DOCKERFILE = f"""
FROM base
ADD --checksum=sha256:{hashlib.sha256(MIB).hexdigest()} http://allowed.test/big/1 /downloaded
ADD --keep-git-dir=true https://allowed.test/git/added.git#main /cloned
USER user
RUN curl -fsS https://allowed.test/ > /tmp/fetched && ! curl -sS https://forbidden.test/
"""


def test_a_build_reaches_what_its_own_policy_allows_and_its_sandboxes_do_not(stack, internet):
    (origin := internet.folder / "git" / "added.git").mkdir(parents=True)
    (origin / "note").write_text("committed\n")
    commit = (
        "git init -qb main; git add note; git -c user.name=a -c user.email=a@a.test commit -qma"
    )
    subprocess.run(["sh", "-ec", commit], cwd=origin, check=True)
    user, token = GIT_LOGIN
    rule = {"host": "allowed.test", "secret": "for-add", "basic_user": user}
    with stack.client() as client:
        client.secrets.put("for-add", token)
        network = {"allow": ["allowed.test"], "inject": [rule]}
        client.templates.build("fetched", dockerfile=DOCKERFILE, network=network)
        (build,) = client.operations(kind="build", limit=1)
        denials = client.events(operation_id=build.id, type="egress.denied")
        assert {each.data["host"] for each in denials} == {"forbidden.test"}
        with Sandbox.create("fetched", client=client) as box:
            seen = box.run("stat -c '%a %s' /downloaded; cat /cloned/note; ls /cloned/.git/HEAD")
            assert seen.stdout == f"600 {len(MIB)}\ncommitted\n/cloned/.git/HEAD\n"
            assert "allowed.test" in box.files.read_text("/tmp/fetched")
            assert box.run("curl https://allowed.test/").denied[0].host == "allowed.test"
