"""Docker in a sandbox. One sandbox serves all tests, since each container costs seconds."""

import json
import shutil

import httpx
import pytest

from sandlot import Sandbox
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.layout import Layout
from tests.api_fixtures import WAIT, Api, succeeded
from tests.built_ins.images import save_curl_image
from tests.egress.site import Site
from tests.support import DIRECT
from tests.templates.conftest import push, running_registry

IMAGE = "allowed.test/curl:1"
POLICY = {"mode": "allowlist", "allow": ["allowed.test"]}


@pytest.fixture(scope="module")
def api(stack):
    with Api(stack) as api:
        yield api


@pytest.fixture(scope="module")
def registry(internet, tmp_path_factory):
    """Makes allowed.test a registry that has the image."""
    folder = tmp_path_factory.mktemp("registry")
    with running_registry(folder) as address, pytest.MonkeyPatch.context() as patch:
        push(save_curl_image(folder / "image.tar"), f"{address}/curl:1")

        def forward(site):
            accept = {"Accept": ",".join(site.headers.get_all("Accept", []))}
            answer = httpx.get(f"http://{address}{site.path}", headers=accept, **DIRECT)
            kind = answer.headers["Content-Type"]
            site.answer(answer.content, answer.status_code, Content_Type=kind)

        patch.setattr(Site, "serve_v2", forward, raising=False)
        yield


@pytest.fixture(scope="module")
def box(api, registry):
    """It has pulled the image through the gateway, and runs the container `web`."""
    created = succeeded(api.begin_create(params=WAIT, template="docker", network=POLICY))
    assert created["result"]["source"] == "base_snapshot"
    box = created["sandbox_id"]
    api.output(box, f"docker pull -q {IMAGE}")
    options = "--name web --restart always --user app -p 8000:80 -e PIP_CERT=/own"
    api.output(box, f"docker run -d {options} {IMAGE} httpd -f -h /etc")
    return box


def test_a_container_obeys_the_policy_and_trusts_the_gateway(api, box, internet):
    script = "curl -sS https://allowed.test/; echo; curl -s https://other.test/; echo $? $PIP_CERT"
    site, rest = api.output(box, f"docker exec web sh -c '{script}'").splitlines()
    assert json.loads(site)["site"] == "allowed.test"
    assert rest == "6 /own", "the name must not resolve, and a variable of its own must stay"
    assert "other.test" not in internet.saw("dns")
    info = api.info(box)
    assert (info["template"], info["memory_mib"], info["disk_mib"]) == ("docker", 2048, 16384)


def test_a_build_trusts_the_gateway_and_its_image_keeps_no_trace_of_that(stack, box):
    bundle = "/etc/ssl/certs/ca-certificates.crt"
    dockerfile = f"""
        FROM {IMAGE}
        RUN curl -fsS https://allowed.test/ -o /without && mkdir -p /etc/ssl/certs \\
            && echo "# its own" > {bundle}
        RUN curl -fsS https://allowed.test/ -o /with && grep -q "its own" $SSL_CERT_FILE \\
            && echo "# replaced" > /new && mv /new {bundle}
    """
    script = f"""
        set -e
        echo "$DOCKERFILE" | docker build -q -t built - >/dev/null
        docker inspect -f '{{{{.Config.Env}}}}' built
        layers=$(docker inspect -f "$LAYERS" built)
        IFS=: read -r last first _ <<< "$layers"
        sudo find $first $last -type f -printf '%P\\n' | sort -u
        sudo cat $first{bundle} $last{bundle}
    """
    layers = "{{.GraphDriver.Data.UpperDir}}:{{.GraphDriver.Data.LowerDir}}"
    env = {"DOCKERFILE": dockerfile, "LAYERS": layers}
    with stack.client() as client:
        result = Sandbox.get(box, client=client).run(script, env=env)
    assert result.exit_code == 0, result.stderr
    assert result.stdout.splitlines() == [
        *("[PATH=/bin]", bundle[1:], "with", "without"),
        *("# its own", "# replaced"),
    ]


def test_containers_live_on_in_a_fork_and_start_again_after_a_boot(stack, api, box):
    ask = "curl -fsS --retry 30 --retry-all-errors --retry-delay 1 localhost:8000/passwd"
    (child,) = api.do("fork", box, count=1)["result"]["sandbox_ids"]
    assert "app:x:1200" in api.output(child, ask)

    api.do("suspend", child)
    # The SDK waits for as long as it takes, and dockerd's start on a busy host takes minutes.
    with stack.client() as client:
        Sandbox.get(child, client=client).wake(memory=False)
    assert api.output(child, "docker ps --format {{.Names}}") == "web"
    assert "app:x:1200" in api.output(child, ask)


def test_a_snapshot_stores_only_what_differs_from_the_template(api, box):
    fresh = api.create(template="docker")
    snapshot_id = api.do("snapshots", fresh)["result"]["snapshot_id"]
    assert api.get(f"/v1/snapshots/{snapshot_id}").json()["stored_bytes"] < 30 * 2**20


@pytest.mark.soak_only
def test_compose_and_unusual_containers_work(stack, box):
    project = f"""
        services:
          site: {{image: {IMAGE}, command: httpd -f -h /etc, init: true}}
          client:
            image: {IMAGE}
            depends_on: [site]
            read_only: true
            volumes: ["/dev:/dev:ro", "/etc/hostname:/etc/ssl/cert.pem"]
            command: >-
              sh -c 'curl -fsS --retry 9 --retry-all-errors site/passwd https://allowed.test/
              && grep ^sb $$SSL_CERT_FILE'
    """
    with stack.client() as client:
        sandbox = Sandbox.get(box, client=client)
        sandbox.files.write("compose.yaml", project)
        result = sandbox.run("docker compose run --rm -T client && docker compose down -t 0")
    assert result.exit_code == 0, result.stderr
    assert all(each in result.stdout for each in ("app:x:1200", "allowed.test", box)), result


@pytest.mark.soak_only
def test_it_wakes_on_a_worker_that_has_nothing_of_the_template(stack, api, box):
    started_at = api.output(box, "docker inspect -f {{.State.StartedAt}} web")
    stack.down()
    layout = Layout(HostSettings(data_dir=str(stack.data_dir)))
    for folder in (layout.images, layout.bases, layout.layer_cache.root):
        shutil.rmtree(folder)
    stack.up()
    with stack.client() as client:
        Sandbox.get(box, client=client).wake()
    assert api.output(box, "docker inspect -f {{.State.StartedAt}} web") == started_at
    assert "allowed.test" in api.output(box, "docker exec web curl -fsS https://allowed.test/")
