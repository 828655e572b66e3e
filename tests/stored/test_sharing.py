"""What a database of an earlier release offers to other regions, once it is migrated."""

import pytest

from sandlot_shared.store.config import sync, tenants
from tests.stored.reading import FIXTURES


@pytest.mark.parametrize("stored", FIXTURES[:5], ids=lambda path: path.name)
async def test_the_upgrade_shares_the_keys_and_nothing_that_was_a_regions_own(store):
    """The first five fixtures are from before regions shared more than keys."""
    page = await sync.read(store, b"", "other", sync.Cursor())
    offered = {(each.entry.kind, each.entry.name) for each in page.changes}
    assert {kind for kind, _ in offered} <= {"key", "revocation", "ceiling", "defaults", "erasure"}
    for key in await tenants.list_keys(store):
        assert ("key", key.id) in offered
        assert (("revocation", key.id) in offered) == (key.state == "revoked")
