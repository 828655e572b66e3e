import pytest

from tests.deploy.programs import new_site


@pytest.fixture
def site():
    with new_site() as made:
        yield made
