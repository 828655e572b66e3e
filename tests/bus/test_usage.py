"""Usage in parts, and what the retention of history leaves of it."""

import pytest

from sandlot import AsyncClient
from sandlot_shared.store.config import tenants
from sandlot_shared.store.projections import writes
from tests.api_fixtures import refused
from tests.bus.conftest import until

FIGURES = ("sandboxes", "vcpu_seconds", "memory_gib_seconds", "storage_gib_seconds")
TEAMS = ("red", "red", "", "ü" * 1000 + "a", "ü" * 1000 + "b", None)


async def test_parts_add_up_and_outlast_the_history_of_deleted_sandboxes(region, store):
    async with region(history_retention_s=1) as running:
        api, start = running.api, (await running.api.get("/v1/events/cursor")).json()["cursor"]

        async def operate(method, path, **body):
            done = (await api.request(method, f"/v1{path}?wait=60", json=body or None)).json()
            assert done["state"] == "succeeded", done
            return done

        async def usage(**query):
            return (await api.get("/v1/usage", params=query)).json()

        labels = [{} if team is None else {"a.team": team} for team in TEAMS]
        ids = [(await operate("POST", "/sandboxes", metadata=e))["sandbox_id"] for e in labels]
        await operate("POST", f"/sandboxes/{ids[0]}/snapshots", name="kept")
        total = await usage()
        period = {"since": total["since"], "until": total["until"]}
        splits = {}
        for by, keys in ("sandbox", ids), ("metadata.a.team", TEAMS):
            pages = [await usage(by=by, limit=2, **period)]
            while cursor := pages[-1]["next_cursor"]:
                pages.append(await usage(by=by, limit=2, cursor=cursor))
            parts = splits[by] = [part for page in pages for part in page["parts"]]
            assert len(parts) == len(set(keys)) and {each["key"] for each in parts} == set(keys)
            for name in FIGURES:
                assert sum(each[name] for each in parts) == pytest.approx(total[name], abs=0.001)
        assert total["sandboxes"] == len(ids) and total["vcpu_seconds"] > 0
        for bad in {"by": "team"}, {"by": "metadata."}, {"by": "sandbox", "cursor": start}:
            refused(await api.get("/v1/usage", params=bad), 400, "invalid_request")
        stranger = await tenants.issue_key(store, await tenants.ensure_tenant(store, "beta"))
        async with AsyncClient(url=str(api.base_url), api_key=stranger.key) as client:
            assert (await client.usage(by="sandbox")).parts == []

        async def is_removed(sandbox_id):
            return (await api.get(f"/v1/sandboxes/{sandbox_id}")).status_code == 404

        for each in ids[:2]:
            await operate("DELETE", f"/sandboxes/{each}")
        await until(lambda: is_removed(ids[1]))
        assert not await is_removed(ids[0]), "it still has a snapshot"
        await writes.rebuild(store)
        assert await is_removed(ids[1])
        await operate("POST", "/sandboxes", snapshot_id="kept")
        await operate("DELETE", "/snapshots/kept")
        await until(lambda: is_removed(ids[0]))

        answer = await api.get("/v1/events", params={"cursor": start, "type": "sandbox.*"})
        refused(answer, 410, "cursor_expired")
        onwards = {"cursor": answer.json()["detail"].split()[-1], "limit": 1000}
        subjects = {
            e["subject"] for e in (await api.get("/v1/events", params=onwards)).json()["items"]
        }
        assert subjects & set(ids) == set(ids[2:])
        await writes.rebuild(store)
        assert await usage(**period) == total
        for by, parts in splits.items():
            assert (await usage(by=by, **period))["parts"] == parts
