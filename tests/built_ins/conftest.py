import pytest

from tests.egress.internet import small_internet
from tests.stack_fixtures import running_stack


@pytest.fixture(scope="package")
def internet(tmp_path_factory):
    with small_internet(tmp_path_factory.mktemp("internet")) as made:
        yield made


@pytest.fixture(scope="package")
def stack(internet):
    """On servers of its own, since those of the session are outside its namespace."""
    with running_stack(built_ins=["docker"], **internet.settings) as started:
        yield started
