import obstore

from sandlot_shared.protocol.transfers import Erase, Erased


async def test_only_the_tenants_folder_is_emptied(snapshotter):
    kept = {"tenants/acme2/a/b/manifest", "public/c/manifest"}
    for key in *kept, "tenants/acme/a/b/manifest", "tenants/acme/unknown":
        obstore.put(snapshotter.raw, key, b"x")
    for _ in range(2):
        assert await snapshotter.answers(Erase("acme", "db")) == [Erased("acme")]
    for refused in Erase("acme2", "another"), Erase("", "db"), Erase("../public", "db"):
        (report,) = await snapshotter.answers(refused)
        assert report.error
    assert {key for key in snapshotter.sizes() if "/" in key} == kept
