import os
import signal
from concurrent.futures import ThreadPoolExecutor
from tarfile import LNKTYPE, REGTYPE, SYMTYPE

import pytest

from sandlot import InvalidRequestError, OperationFailedError, Sandbox
from sandlot_shared.domain.placement import Place
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections.templates import TEMPLATES
from sandlot_shared.store.state import workers
from tests.stacks import eventually, footprint
from tests.templates.conftest import PASSWORD, push
from tests.templates.images import save_image, tar_of

RANDOM = "od -An -N8 -tx8 /dev/urandom"


def output(client, script, template="base", **options):
    with Sandbox.create(template, client=client, **options) as box:
        return box.run(script, check=True).stdout


def test_versions_are_tagged_listed_and_removed(cli, client):
    first, second = (
        cli("template", "build", "typed", "--image=base", f"--ready=echo -n {word} > word")
        for word in ("one", "two")
    )
    assert (first.returncode, second.returncode, second.stderr) == (0, 0, b"starting\n")
    assert output(client, "cat word", "typed") == "two"
    cli.text("template", "tag", first.stdout.decode().strip(), "latest")
    assert cli.text("run", "--template", "typed", "cat", "word") == "one"
    assert cli.text("template", "ls").count("typed") == 2
    cli.text("template", "rm", "typed:latest")
    assert output(client, "cat word", "typed") == "two"


def test_a_failed_build_says_why_and_changes_nothing(client, stack):
    client.templates.build("kept", image="base")
    before, log = client.templates.get("kept"), []
    newest_sandbox = client.sandboxes(include_deleted=True, limit=1)
    failing = {"start": "echo trying; getent hosts forbidden.test", "ready": "false"}
    with pytest.raises(OperationFailedError, match=r"(?s)starting: .*denied forbidden") as error:
        client.templates.build("kept", image="base", on_log=log.append, **failing)
    assert (error.value.code, error.value.fault) == ("build_failed", "caller")
    assert "\ntrying\n" in "".join(log) and client.templates.get("kept") == before

    assert error.value.operation.target_id == before.id
    assert client.sandboxes(include_deleted=True, limit=1) == newest_sandbox
    assert [each.slots_used for each in stack.with_store(workers.list_workers)] == [0]
    assert client.sandboxes() == client.snapshots() == []


@pytest.mark.parametrize("next_is_placed_first", [False, True])
def test_a_canceled_build_leaves_no_vm(api, stack, next_is_placed_first):
    """Once the next build is placed, the record no longer names the canceled one's VM."""
    body = {"image": "base", "start": "echo begun-$((1 + 1))", "ready": "sleep 600"}
    build = api.post("/v1/templates/endless/builds", json=body).json()

    @eventually
    def has_begun():
        assert "begun-2" in api.get("/v1/events", params={"operation_id": build["id"]}).text

    @eventually
    def one_vm_is_gone():
        assert len(footprint(stack.data_dir).vmms) < vms

    async def place_next(store):
        (worker,) = await workers.list_workers(store)
        await append(store, TEMPLATES, build["target_id"], Place(behind["id"], worker.id))

    has_begun()
    vms = len(footprint(stack.data_dir).vmms)
    behind = api.post("/v1/templates/endless/builds", json={"image": "base"}).json()
    os.kill(scheduler := stack.pid("scheduler"), signal.SIGSTOP)
    try:
        assert api.post(f"/v1/operations/{build['id']}/cancel").json()["state"] == "canceled"
        if next_is_placed_first:
            stack.with_store(place_next)
    finally:
        os.kill(scheduler, signal.SIGCONT)
    assert api.get(f"/v1/operations/{behind['id']}?wait=200").json()["state"] == "succeeded"
    one_vm_is_gone()


def test_a_delete_by_id_spares_a_version_whose_tag_is_that_id(client):
    older, newer = (client.templates.build("alike", image="base") for _ in range(2))
    client.templates.tag(newer, older.partition(":")[2])
    client.templates.delete(older)
    assert [f"alike:{each.id}" for each in client.templates.get("alike").versions] == [newer]


@pytest.mark.parametrize("path", ["/v1/events", "/v1/operations"])
def test_a_name_in_place_of_a_targets_id_is_refused(api, path):
    answer = api.get(path, params={"target_id": "web"})
    assert (answer.status_code, answer.json()["detail"][:10]) == (400, "target_id:")


def test_six_builds_of_one_name_all_end_usable(client):
    def build(number):
        return client.templates.build("raced", image="base", ready=f"echo -n {number} > number")

    with ThreadPoolExecutor(6) as threads:
        versions = list(threads.map(build, range(6)))
    assert [output(client, "cat number", each) for each in versions] == list("012345")
    assert [each.tags for each in client.templates.get("raced").versions] == [["latest"], *[[]] * 5]
    with Sandbox.create("raced", client=client) as box:
        client.templates.delete("raced")
        box.suspend()
        assert box.run("true").ok
    with pytest.raises(InvalidRequestError, match="none called raced"):
        Sandbox.create("raced", client=client)


def test_a_started_application_runs_in_every_sandbox_and_in_the_pool(client, tiny):
    fetch = "wget -qO- http://127.0.0.1:8000/stamp"
    start = f"{RANDOM} > /tmp/stamp; sleep 1; exec httpd -f -p 8000 -h /tmp"
    client.templates.build("served", image=tiny, start=start, ready=fetch, pool_size=1)
    stamp = output(client, fetch, "served")

    @eventually
    def comes_from_the_pool():
        with Sandbox.create("served", client=client) as box:
            assert box.source == "warm_pool"
            assert box.run(f"{fetch}; cat /etc/hostname").stdout == f"{stamp}{box.id}\n"
            box.suspend()
            assert box.run(fetch).stdout == stamp

    comes_from_the_pool()
    assert client.templates.set_pool("served", 0).pool_size == 0
    with Sandbox.create("served", client=client, memory_mib=256, disk_mib=5000) as box:
        again = box.run(f"until {fetch}; do sleep 1; done", timeout_s=60, check=True).stdout
        assert box.source == "boot" and again != stamp
        box.suspend()
        assert box.run(fetch).stdout == again
    with pytest.raises(OperationFailedError, match="start command exited with 3"):
        client.templates.build("served", image=tiny, start="exit 3", ready="false")


def test_a_live_sandbox_and_the_base_template_become_templates(client, stack):
    version = client.templates.build("on-base", image="base", ready="echo built > mark")
    with Sandbox.create(version, client=client) as box:
        box.run("echo held > /dev/shm/mark")
        client.templates.build("captured", sandbox_id=box.id, tags=["v1"])
    seen = output(client, "cat mark /dev/shm/mark; whoami", "captured:v1")
    assert seen == "built\nheld\nuser\n"

    key = stack.new_tenant("stranger")
    with type(client)(stack.url, key) as stranger, pytest.raises(InvalidRequestError):
        Sandbox.create(version, client=stranger)


def test_a_hostile_layer_writes_only_within_its_image(client, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (secret := outside / "secret").write_text("the host's")
    lower = tar_of(
        ("gone", REGTYPE, b""),
        (f"{outside}/secret"[1:], REGTYPE, b"the image's\n"),
        ("door", SYMTYPE, str(outside)),
    )
    upper = tar_of(
        (".wh.gone", REGTYPE, b""),
        ("door/through-a-link", REGTYPE, b""),
        (f"{'../' * 20}{outside}/through-dots", REGTYPE, b""),
        ("stolen", LNKTYPE, str(secret)),
    )
    client.templates.build("hostile", archive=save_image(tmp_path / "image.tar", lower, upper))
    assert list(outside.iterdir()) == [secret]
    seen = output(client, "cat /stolen; ls /door/; [ ! -e /gone ]", "hostile")
    assert seen == "the image's\nsecret\nthrough-a-link\nthrough-dots\n"


def test_a_registry_needs_its_login_and_the_operators_leave(client, locked_registry, tmp_path):
    name = push(save_image(tmp_path / "image.tar", User="4321:8765"), f"{locked_registry}/own")
    client.secrets.put("registry", PASSWORD)
    client.templates.build("own", image=name, registry_user="me", registry_secret="registry")
    assert output(client, "id -u; id -g", "own") == "4321\n8765\n"
    assert PASSWORD not in str(list(client.events()))
    with pytest.raises(OperationFailedError, match=r"(?i)unauthorized|authentication"):
        client.templates.build("own", image=name)
    with pytest.raises(OperationFailedError, match="SANDLOT_PRIVATE_REGISTRIES"):
        client.templates.build("own", image=name.replace("127.0.0.1", "localhost"))


def test_create_takes_an_image_and_fetches_each_digest_once(client, registry, tmp_path):
    logs = []
    for edition in ("1", "1", "2"):
        archive = save_image(tmp_path / "image.tar", Env=[f"EDITION={edition}"], WorkingDir="/job")
        with Sandbox.create(image=push(archive, f"{registry}/moving"), client=client) as box:
            box.suspend()
            assert box.run("echo $EDITION $PWD").stdout == f"{edition} /job\n"
            logs.append(str(list(box.events(type="build.output"))))
    assert ["(cached)" in each for each in logs] == [False, True, False]


def test_a_build_outlasts_its_workers_death(client, stack, tmp_path):
    kills, log = [], []

    def kill_once(text):
        log.append(text)
        if "begun\n" in text and not kills:
            kills.append(stack.kill("worker"))

    archive = save_image(tmp_path / "image.tar", tar_of(("mark", REGTYPE, b"uploaded")))
    slow = {"start": "echo begun", "ready": "sleep 3"}
    client.templates.build("survivor", archive=archive, on_log=kill_once, **slow)
    assert kills and "(cached)" in "".join(log)
    assert output(client, "cat /mark", "survivor") == "uploaded"


def test_a_template_that_the_worker_has_evicted_is_fetched_again(start_stack, tmp_path):
    stack = start_stack(snapshot_cache_gib=0.001, build_cache_gib=0)
    volume = stack.data_dir / "worker/volume"

    @eventually
    def holds_none_of_it():
        assert not [*volume.glob("shelf/*/memory"), *volume.glob("steps/*")]

    with stack.client() as client:
        for source in {"archive": save_image(tmp_path / "image.tar")}, {"image": "base"}:
            client.templates.build("evicted", **source)
            holds_none_of_it()
            with Sandbox.create("evicted", client=client) as box:
                assert box.run("true").ok and list(box.events(type="sandbox.fetched"))
