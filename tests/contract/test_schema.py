"""Schemathesis against the OpenAPI document: no 500, and no answer off its schema."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from sandlot_api.http.app import openapi_document
from tests.support import count

ROUTES = [
    (method.upper(), path)
    for path, each in openapi_document()["paths"].items()
    for method in each
    if not path.startswith("/v1/admin/")
]
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
# These would end the sandbox that the others use, keep it busy, or never answer.
NOT_ON_THE_LIVE_ONE = {
    *("delete_sandbox", "delete_snapshot", "pause_sandbox", "suspend_sandbox", "take_snapshot"),
    *("fork_sandbox", "update_sandbox", "watch_folder", "delete_volume"),
}


@pytest.fixture(scope="module")
def schema(stack, owner):
    owner.api.do("delete", gone := owner.api.create())
    owner.gone = {"sandbox": gone}
    stack.cli("admin", "tenant", "quota", owner.tenant, "--sandboxes=1")
    return schemathesis.openapi.from_dict(owner.api.get("/openapi.json").json())


@pytest.mark.soak
@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_any_request_gets_an_answer_of_the_documented_shape(stack, owner, schema, method, path):
    operation = schema[path][method]
    name = operation.definition.raw["operationId"]
    # The quota has no room for a volume's file server. A sandbox's routes have the same handlers.
    is_spared = name in NOT_ON_THE_LIVE_ONE or name.endswith("_in_volume")
    real = owner.gone if is_spared else owner.ids

    @seed(1)
    @settings(
        max_examples=count(12, 300),
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.one_of(*(operation.as_strategy(generation_mode=e) for e in GenerationMode)),
        st.booleans(),
    )
    def send(case, has_made_up_ids):
        if not has_made_up_ids:
            case.path_parameters.update({k: real[k] for k in case.path_parameters if k in real})
        if "wait" in case.query:
            case.query["wait"] = 0
        if isinstance(case.body, dict) and case.body.get("count") in range(3, 1001):
            case.body["count"] = 2  # More would fill the tenant's queue.
        key = {"Authorization": owner.api.headers["Authorization"]}
        answer = case.call(stack.url, headers=key, timeout=60, proxies={"http": ""})
        assert answer.status_code != 500, case.as_curl_command()
        case.validate_response(answer, checks=CHECKS)

    send()
