from tests.api_fixtures import WAIT, Api, refused, succeeded
from tests.chaos.hosts import frozen
from tests.stacks import eventually


def test_an_operation_is_accepted_and_polled_by_id(api):
    answer = api.begin_create()
    accepted = answer.json()
    assert (answer.status_code, accepted["state"], accepted["kind"]) == (202, "queued", "create")
    assert api.info(accepted["sandbox_id"])["id"] == accepted["sandbox_id"]
    ended = api.finish(answer)
    assert (ended["id"], ended["state"]) == (accepted["id"], "succeeded")
    assert ended["result"]["source"] in ("warm_pool", "base_snapshot")
    assert api.output(ended["sandbox_id"], "hostname") == ended["sandbox_id"]


def test_a_paused_sandbox_names_wake_and_keeps_its_processes(api):
    box = api.create()
    pid = api.output(box, "sleep 300 & echo $!")
    api.do("pause", box)
    assert api.do("pause", box)["state"] == "succeeded"
    answer = api.post(f"/v1/sandboxes/{box}/commands", json={"shell": "true"})
    refused(answer, 409, "wrong_state", f"POST /v1/sandboxes/{box}/wake")
    api.do("wake", box)
    assert api.output(box, f"cat /proc/{pid}/comm") == "sleep"


def test_the_guest_has_the_size_that_was_asked_for(api):
    created = succeeded(api.begin_create(params=WAIT, cpus=2, memory_mib=300, disk_mib=2000))
    assert created["result"] == {"source": "boot"}
    script = "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo; df -m --output=size / | tail -1"
    cpus, memory_kib, disk_mib = map(int, api.output(created["sandbox_id"], script).split())
    assert cpus == 2 and 220 < memory_kib / 1024 <= 300 and 1800 < disk_mib <= 2000


def test_a_name_or_a_prefix_finds_a_sandbox_and_a_delete_frees_the_name(api):
    box = api.create(name=api.mark)
    assert api.info(api.mark)["id"] == api.info(box[:12])["id"] == box
    refused(api.begin_create(name=api.mark), 409, "name_taken", api.mark)
    api.do("delete", api.mark)
    assert api.info(box)["state"] == "deleted"
    assert api.create(name=api.mark) != box


def test_lists_filter_and_page(api):
    first, second, third = (api.create(metadata={"n": str(n % 2)}) for n in range(3))
    api.do("pause", second)
    api.do("delete", third)

    def listed(*metadata, **params):
        params["metadata"] = [f"test={api.mark}", *metadata]
        page = api.get("/v1/sandboxes", params=params).json()
        return [item["id"] for item in page["items"]], page["next_cursor"]

    assert listed() == ([second, first], None)
    assert listed(state="paused") == listed("n=1") == ([second], None)
    assert listed(state=["deleted", "running"]) == ([third, first], None)
    ids, cursor = listed(include_deleted=True, limit=2)
    assert (ids, listed(include_deleted=True, cursor=cursor)) == ([third, second], ([first], None))
    api.patch(f"/v1/sandboxes/{first}", json={"metadata": {"test": api.mark, "n": "1"}})
    deletes = api.delete("/v1/sandboxes", params={"metadata": ["n=1", f"test={api.mark}"], **WAIT})
    assert [each["sandbox_id"] for each in deletes.json()["items"]] == [second, first]
    assert listed() == ([], None)


def test_a_key_repeats_its_answer_and_refuses_another_body(api):
    key = {"Idempotency-Key": api.mark}
    first = succeeded(api.begin_create(key, WAIT, name=api.mark))
    assert succeeded(api.begin_create(key, WAIT, name=api.mark)) == first
    refused(api.begin_create(key, cpus=2), 422, "idempotency_mismatch")

    again = {"params": WAIT, "headers": {"Idempotency-Key": f"{api.mark}-pause"}}
    pause = succeeded(api.post(f"/v1/sandboxes/{api.mark}/pause", **again))
    api.do("delete", api.mark)
    assert succeeded(api.post(f"/v1/sandboxes/{api.mark}/pause", **again)) == pause


def test_tenants_see_nothing_of_each_other(api, stack):
    operation = succeeded(api.begin_create(params=WAIT, name=api.mark))
    box = operation["sandbox_id"]
    stack.cli("admin", "tenant", "create", api.mark)
    key = stack.cli("admin", "key", "create", api.mark).stdout.strip()
    with Api(stack, key) as other:
        for method, path, body in [
            ("GET", f"/v1/sandboxes/{box}", None),
            ("GET", f"/v1/sandboxes/{api.mark}", None),
            ("DELETE", f"/v1/sandboxes/{box}", None),
            ("POST", f"/v1/sandboxes/{box}/pause", None),
            ("POST", f"/v1/sandboxes/{box}/commands", {"shell": "true"}),
            ("GET", f"/v1/sandboxes/{box}/files?path=/etc/hostname", None),
            ("GET", f"/v1/operations/{operation['id']}", None),
            ("GET", f"/v1/events?sandbox_id={box}", None),
        ]:
            refused(other.request(method, path, json=body), 404, "not_found")
        assert other.get("/v1/sandboxes").json()["items"] == []
        assert [each["type"] for each in other.history()] == ["key.created"]

        listing = stack.cli("admin", "key", "ls").stdout
        (key_id,) = [line.split()[0] for line in listing.splitlines() if api.mark in line]
        own = other.create()
        with other.events("GET", f"/v1/events?sandbox_id={own}&type=sandbox.deleted") as stream:
            with frozen([stack.pid("scheduler")]):
                other.delete(f"/v1/sandboxes/{own}")
                stack.cli("admin", "key", "revoke", key_id)
            assert [data["code"] for _, _, data in stream] == ["unauthorized"]
        refused(other.get("/v1/sandboxes"), 401, "unauthorized")


def test_only_health_and_the_document_need_no_key(api):
    del api.headers["Authorization"]
    for path in ("/healthz", "/readyz", "/openapi.json"):
        assert api.get(path).status_code == 200
    for path, methods in api.get("/openapi.json").json()["paths"].items():
        for method in methods if path.startswith("/v1") else ():
            refused(api.request(method, path.replace("{port}", "80")), 401, "unauthorized")


def test_history_pages_in_order_and_streams_without_a_gap(api):
    box = api.create()
    pause = api.do("pause", box)

    @eventually
    def numbered():
        events = api.history(sandbox_id=box)
        assert len(events) == 10
        return events

    events = numbered()
    assert [event["type"] for event in events] == [
        "sandbox.requested",
        "operation.requested",
        "sandbox.placed",
        "operation.started",
        "sandbox.created",
        "operation.succeeded",
        "operation.requested",
        "operation.started",
        "sandbox.paused",
        "operation.succeeded",
    ]
    assert {event["subject"] for event in events} == {box}
    assert api.history(operation_id=pause["id"]) == events[6:]
    assert api.history(sandbox_id=box, type="sandbox.paused") == [events[8]]
    page = api.get("/v1/events", params={"sandbox_id": box, "limit": 4}).json()
    assert page["items"] + api.history(sandbox_id=box, cursor=page["next_cursor"]) == events

    resume = {"Last-Event-ID": events[7]["cursor"]}
    with api.events("GET", f"/v1/events?sandbox_id={box}", resume) as stream:
        streamed = [next(stream)[2] for _ in range(2)]
        api.do("delete", box)
        # The VM's last sample of usage comes before, among or after the delete's events.
        while [each["type"] for each in streamed].count("operation.succeeded") < 2:
            streamed.append(next(stream)[2])
    recorded = api.history(sandbox_id=box)[8:]
    assert streamed == recorded[: len(streamed)]
    assert all(each["type"] == "usage.sampled" for each in recorded[len(streamed) :])
    lifecycle = [each["type"] for each in streamed if each["type"] != "usage.sampled"]
    assert (len(lifecycle), lifecycle[-2]) == (6, "sandbox.deleted")
