import pytest

from tests.built_ins.conftest import internet as internet
from tests.cli.conftest import cli as cli
from tests.compose.images import save_redis_image
from tests.stack_fixtures import running_stack
from tests.templates.conftest import locked_registry_in, push, running_registry


@pytest.fixture(scope="package")
def registry(internet, tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as address:
        yield address


@pytest.fixture(scope="package")
def locked_registry(internet, tmp_path_factory):
    with locked_registry_in(tmp_path_factory.mktemp("locked")) as address:
        yield address


@pytest.fixture(scope="package")
def redis_archive(tmp_path_factory):
    return save_redis_image(tmp_path_factory.mktemp("redis") / "image.tar")


@pytest.fixture(scope="package")
def redis(registry, redis_archive):
    return push(redis_archive, f"{registry}/redis:7")


@pytest.fixture(scope="package")
def stack(internet, registry, locked_registry):
    """On servers of its own, since those of the session are outside its namespace."""
    registries = f"{registry},{locked_registry}"
    with running_stack(
        built_ins=["docker"], private_registries=registries, **internet.settings
    ) as started:
        yield started


@pytest.fixture(scope="package")
def client(stack):
    with stack.client() as client:
        yield client
