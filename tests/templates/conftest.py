import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.cli.conftest import cli as cli
from tests.stack_fixtures import running_stack
from tests.stacks import eventually
from tests.templates.images import save_image
from tests.templates.scripted_registry import serving

PASSWORD = "open sesame"
_BCRYPTED = "$2b$04$yhIsuGM92a.wFXH7ISZB5eknguut6h6Kk2DZS/j9PSavgsMjH7f/S"


@contextmanager
def running_registry(folder, auth=""):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    (folder / "config.yml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}}}}}\n"
        f"http: {{addr: '127.0.0.1:{address[1]}'}}\n{auth}"
    )

    @eventually
    def listens():
        with socket.socket() as probe:
            assert probe.connect_ex(address) == 0

    command = ["docker-registry", "serve", folder / "config.yml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            listens()
            yield f"127.0.0.1:{address[1]}"
        finally:
            server.kill()


def push(archive, name):
    options = ("--quiet", "--dest-tls-verify=false", f"--dest-creds=me:{PASSWORD}")
    places = (f"docker-archive:{archive}", f"docker://{name}")
    subprocess.run(["skopeo", "--insecure-policy", "copy", *options, *places], check=True)
    return name


@pytest.fixture(scope="package")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as address:
        yield address


def locked_registry_in(folder):
    (folder / "users").write_text(f"me:{_BCRYPTED}\n")
    return running_registry(folder, f"auth: {{htpasswd: {{realm: test, path: {folder}/users}}}}\n")


@pytest.fixture(scope="package")
def locked_registry(tmp_path_factory):
    with locked_registry_in(tmp_path_factory.mktemp("locked")) as address:
        yield address


@pytest.fixture(scope="package")
def tiny(registry, tmp_path_factory):
    archive = save_image(tmp_path_factory.mktemp("tiny") / "image.tar", Env=["FROM_IMAGE=yes"])
    return push(archive, f"{registry}/tiny:1")


@pytest.fixture(scope="package")
def front(registry):
    """Sends every request on to `registry`, unless its `refusal` is set."""

    def answer(path):
        if path == "/v2/":
            return 200, {}, b"{}"
        return server.refusal or (307, {"Location": f"http://{registry}{path}"}, b"")

    with serving(answer) as server:
        server.address, server.refusal = f"127.0.0.1:{server.port}", None
        yield server


@pytest.fixture(scope="package")
def stack(servers, registry, locked_registry, front):
    registries = f"{registry},{locked_registry},{front.address}"
    with running_stack(servers, built_ins=["docker"], private_registries=registries) as started:
        yield started


@pytest.fixture(scope="package")
def client(stack):
    with stack.client() as client:
        yield client
