"""What no SDK sends: bad input, wrong tokens, another tenant's key."""

import gzip
import json

import httpx
import pytest

from sandlot_api.e2b import names, steps
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_worker.builds import plan
from sandlot_worker.builds.defaults import Defaults


@pytest.fixture
def box(http):
    made = http.post("/v2/sandboxes", json={"templateID": "base"}).json()
    yield made
    http.delete(f"/sandboxes/{made['sandboxID']}")


def refused(answer, status, mentions=""):
    assert answer.status_code == answer.json()["code"] == status, answer.text
    assert mentions in answer.json()["message"]


def test_it_is_a_native_sandbox_with_e2bs_defaults(box, api):
    info = api.info(box["sandboxID"])
    assert (info["network"], info["public_ports"]) == ({"mode": "public"}, [0])
    assert (info["timeout_s"], info["idle_timeout_s"], info["auto_wake"]) == (300, None, False)


def test_a_repeated_create_makes_one_sandbox(http, box):
    body, key = {"templateID": "base", "aNewOption": None}, {"Idempotency-Key": box["sandboxID"]}
    first, second = (http.post("/v2/sandboxes", json=body, headers=key).json() for _ in range(2))
    assert first == second and http.delete(f"/sandboxes/{first['sandboxID']}").status_code == 204


@pytest.mark.parametrize(
    ("fields", "status", "mentions"),
    [
        ({"aNewOption": 1}, 501, "aNewOption"),
        ({"network": {"httpsPorts": [443]}}, 501, "network.httpsPorts"),
        ({"timeout": -1}, 400, "timeout"),
        ({"metadata": {"a": "\0"}}, 400, "NUL"),
        ({"network": {"denyOut": ["not a range"]}}, 400, "not a range"),
        ({"network": {"maskRequestHost": "a\r\nb: c"}}, 400, "port_host"),
        ({"memoryMB": 10**6}, 400, "limit"),
    ],
)
def test_a_bad_create_is_refused_by_name(http, fields, status, mentions):
    refused(http.post("/v2/sandboxes", json={"templateID": "base", **fields}), status, mentions)


def test_nothing_opens_without_its_own_credential(http, box, stack):
    stack.cli("admin", "tenant", "create", "other")
    key = json.loads(stack.cli("admin", "key", "create", "other", "--json").stdout)["key"]
    path, token = f"/sandboxes/{box['sandboxID']}", box["envdAccessToken"]
    refused(http.get(path, headers={"X-API-Key": ""}), 401)
    for method, tail in (("GET", ""), ("DELETE", ""), ("POST", "/connect"), ("POST", "/fork")):
        refused(http.request(method, path + tail, headers={"X-API-Key": key}), 404)
    routed = {"E2b-Sandbox-Id": box["sandboxID"], "E2b-Sandbox-Port": "49983"}
    for wrong in ("", token[:-1], box["trafficAccessToken"]):
        refused(http.get("/files?path=/etc/hosts", headers=routed | {"X-Access-Token": wrong}), 401)
    assert http.get("/files?path=/etc/hosts", headers={"X-Access-Token": token}).is_success
    refused(http.get("/", headers=routed | {"E2b-Sandbox-Port": "8000"}), 403)
    refused(http.get("/v2/sandboxes?aNewFilter=1"), 501, "aNewFilter")
    refused(http.get("/health", headers={"E2b-Sandbox-Id": "unknown"}), 502, "was not found")
    refused(http.put("/templates/uploads/a.b.9999999999.c", content=b""), 401)


def test_a_damaged_upload_is_refused(http, box):
    headers = {"X-Access-Token": box["envdAccessToken"]}
    cut = gzip.compress(b"text")[:-4]
    zipped = headers | {"Content-Encoding": "gzip"}
    refused(http.post("/files?path=a", content=cut, headers=zipped), 400, "gzip")
    form = httpx.Request("POST", "http://a", files={"file": ("a", b"text")})
    typed = headers | {"Content-Type": form.headers["Content-Type"]}
    refused(http.post("/files", content=form.read()[:-20], headers=typed), 400, "multipart")
    link = http.get("/templates/any/files/abc").json()["url"]
    refused(http.put(link, content=b"no archive"), 400, "tar")
    assert not http.get("/templates/any/files/abc").json()["present"]


def test_a_builds_id_leads_back_to_its_operation():
    operation_id = new_id(Kind.OPERATION, "here")
    assert names.id_of_build(Kind.OPERATION, names.build_id(operation_id), "here") == operation_id


@pytest.mark.parametrize("odd", ["a b", "it's", 'say "x"', "back\\slash", "ü\n", "[1]"])
def test_a_steps_text_reaches_the_guest_as_it_was_given(odd):
    given = [
        ("ENV", "A", odd, "B", f"{odd}$A"),
        ("COPY", "from", f"/{odd}"),
        ("WORKDIR", f"/{odd}"),
    ]
    theirs = [steps.TheirStep(type=kind, args=args) for kind, *args in given]
    done, defaults = steps.translate(theirs, needs_account=False), Defaults()
    *_, (_, copy), _ = plan.actions(Recipe(steps=tuple(done.steps)), defaults, done.values)
    assert defaults.env == {"A": odd, "B": odd * 2}
    assert copy.destination == defaults.workdir == f"/{odd}"
