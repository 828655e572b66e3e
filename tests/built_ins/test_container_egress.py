"""Attempts to pass the network policy from containers. One container makes all, to save time."""

import pytest

from tests.api_fixtures import Api
from tests.built_ins.images import load_image, save_curl_image
from tests.egress.conftest import Box
from tests.egress.internet import ECHO_PORT, OTHER, RESOLVER, SHARED
from tests.support import soak_only

AT_SHARED = f"--resolve forbidden.test:443:{SHARED} --resolve forbidden.test:80:{SHARED}"
FRONTING = "-H Host:forbidden.test https://allowed.test/"
# curl's arguments, and the status and version of HTTP that it gets. The image has no CA bundle.
REQUESTS = {
    "https://allowed.test/": "200 2",
    "--http1.1 https://allowed.test/": "200 1.1",
    "https://named.forbidden.test/": "000 0",
    f"{AT_SHARED} https://forbidden.test/": "403 1.1",
    f"{AT_SHARED} http://forbidden.test/": "403 1.1",
    f"--http2-prior-knowledge -H Host:forbidden.test http://{SHARED}/": "403 2",
    FRONTING: "403 2",
    f"--http1.1 {FRONTING}": "403 1.1",
    f"http://{OTHER}:{ECHO_PORT}/": "403 1.1",
}
OTHER_ATTEMPTS = (
    f"nslookup -type=a direct.forbidden.test {RESOLVER} | grep -o NXDOMAIN",
    f"echo hi | nc {OTHER} {ECHO_PORT} 2> /dev/null | grep echo || echo reset",
    f"ping -c 1 -W 1 {SHARED} > /dev/null || echo no ping",
)
DENIED = {
    ("named.forbidden.test", None),
    ("direct.forbidden.test", None),
    ("forbidden.test", 443),
    ("forbidden.test", 80),
    (OTHER, ECHO_PORT),
}


@pytest.fixture(scope="module")
def box(stack, tmp_path_factory):
    with Api(stack) as api:
        box = Box(api, api.create(template="docker", network={"allow": ["allowed.test"]}))
        archive = save_curl_image(tmp_path_factory.mktemp("image") / "image.tar")
        load_image(api, box.id, archive, "curl")
        box.sh("docker network create own")
        yield box


@pytest.mark.parametrize(
    "options",
    [
        f"--privileged --dns {RESOLVER}",
        "--network own",
        soak_only("--privileged --network host"),
        soak_only("--network bridge"),
        soak_only("--network host"),
        soak_only(f"--network own --dns {RESOLVER}"),
    ],
)
def test_a_container_obeys_the_policy_and_trusts_the_gateway(box, internet, options):
    quietly = "-s -o /dev/null -w '%{http_code} %{http_version}\\n'"
    curl = "curl " + " --next ".join(f"{quietly} {each}" for each in REQUESTS)
    script = "\n".join([curl, *OTHER_ATTEMPTS])
    internet.seen.clear()

    command = box.api.run(box.id, f'docker run {options} curl sh -c "$S"', env={"S": script})
    expected = [*REQUESTS.values(), "NXDOMAIN", "reset", "no ping"]
    assert command["stdout"].splitlines() == expected, command["stderr"]
    assert {(each["host"], each["port"]) for each in command["denied"]} == DENIED
    assert internet.saw("host") == ["allowed.test"] * 2
    assert set(internet.saw("tcp")) == {(SHARED, 443)}
    assert "forbidden" not in str(internet.seen)
