"""A start that finds no room has the words on which E2B's clients wait."""

import json
from functools import partial

import pytest

from scripts.e2b_clients import python_of
from tests.api_fixtures import Api
from tests.e2b.conftest import PROGRAMS, QUEUE_LIMIT
from tests.support import soak_only

WORDS = "maximum number of concurrent"


# A quota of none refuses at once. At a quota of one, a start first waits its 40 s.
@pytest.mark.parametrize("quota", ["0", soak_only("1")])
def test_a_create_a_resume_and_a_fork_at_the_quota_and_at_the_queues_limit(stack, run, http, quota):
    tenant = f"limited-{quota}"
    stack.cli("admin", "tenant", "create", tenant)
    key = json.loads(stack.cli("admin", "key", "create", tenant, "--json").stdout)["key"]
    set_quota = partial(stack.cli, "admin", "tenant", "quota", tenant)
    program = partial(run, python_of("newest"), PROGRAMS / "limits.py", E2B_API_KEY=key)
    http.headers["X-API-Key"] = key
    with Api(stack, key) as api:
        api.do("suspend", paused := api.create(queue_timeout_s=40))
        running = api.create()
        set_quota("--sandboxes", quota)
        program("quota_exceeded", running, paused)

        set_quota("--sandboxes", "off", "--memory-mib", "256")
        too_large = http.post("/v2/sandboxes", json={"templateID": "base"})
        assert too_large.status_code == 400 and WORDS not in too_large.text

        set_quota("--memory-mib", "512")
        for _ in range(QUEUE_LIMIT):
            assert api.begin_create(queue_timeout_s=600).status_code == 202
        program("wait until some have started", running, paused)
        token = http.get(f"/sandboxes/{paused}").json()["envdAccessToken"]
        woken = http.get("/files?path=/etc/hosts", headers={"X-Access-Token": token})
        assert woken.status_code == 429 and WORDS in woken.text
