"""E2B's clients default to its cloud, so they run only in a namespace with no route out."""

import json
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from scripts.e2b_clients import python_of
from tests.egress.internet import small_internet
from tests.stack_fixtures import running_stack
from tests.support import DIRECT
from tests.templates.conftest import PASSWORD, locked_registry_in, push
from tests.templates.images import save_image

PROGRAMS = Path(__file__).with_name("programs")
QUEUE_LIMIT = 4


@pytest.fixture(scope="package")
def internet(tmp_path_factory):
    with small_internet(tmp_path_factory.mktemp("internet")) as made:
        yield made


@pytest.fixture(scope="package")
def registry(internet, tmp_path_factory):
    with locked_registry_in(tmp_path_factory.mktemp("registry")) as address:
        yield address


@pytest.fixture(scope="package")
def stack(internet, registry):
    with running_stack(
        built_ins=["science"],
        private_registries=registry,
        tenant_queue_limit=QUEUE_LIMIT,
        **internet.settings,
    ) as started:
        yield started


@pytest.fixture(scope="package")
def run(stack, internet, registry, tmp_path_factory):
    """Runs a program with nothing but what `sandlot env` prints."""
    variables = json.loads(stack.cli("env", "--json").stdout)
    assert {value for name, value in variables.items() if name.endswith("URL")} == {stack.url}
    home = tmp_path_factory.mktemp("home")
    variables |= {
        "HOME": str(home),
        "PYTHONDONTWRITEBYTECODE": "1",
        "IMAGE": push(save_image(home / "image.tar"), f"{registry}/tiny:1"),
        "IMAGE_PASSWORD": PASSWORD,
        "SITE_ROOT": internet.root_certificate,
    }

    def run_program(*argv, **more):
        assert {name for _, name in socket.if_nameindex()} >= {"lo", "near"}, "not our namespace"
        result = subprocess.run(
            argv, env=variables | more, cwd=home, capture_output=True, text=True, timeout=1400
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run_program


@pytest.fixture(scope="package")
def run_python(run):
    def run_scenario(client, program, *arguments):
        return run(python_of(client), PROGRAMS / f"{program}.py", *arguments)

    return run_scenario


@pytest.fixture
def http(stack):
    headers = {"X-API-Key": stack.api_key}
    with httpx.Client(base_url=stack.url, headers=headers, timeout=120, **DIRECT) as client:
        yield client
