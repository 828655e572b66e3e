"""One stack from `sandlot up --regions eu,us`, with real VMs. `api` and `client` reach eu."""

import json
from types import SimpleNamespace

import pytest

from tests.api_fixtures import Api
from tests.prebuilt import use_prebuilt_data
from tests.stacks import Stack, footprint


@pytest.fixture(scope="package")
def stack():
    with Stack() as both:
        use_prebuilt_data(both)
        both.up("--regions", "eu,us")
        both.us_dir = both.data_dir / "regions/us"
        variables = json.loads(both.cli("env", "--json", "--data-dir", both.us_dir).stdout)
        assert variables["SANDLOT_API_KEY"] == both.api_key
        both.us = SimpleNamespace(url=variables["SANDLOT_URL"], api_key=both.api_key)
        yield both
    assert not footprint(both.us_dir)


@pytest.fixture
def client(stack):
    with stack.client() as of_eu:
        yield of_eu


@pytest.fixture
def us(stack, api):
    """As `api`, but it reaches us."""
    with Api(stack.us) as of_us:
        of_us.mark = api.mark
        yield of_us
