"""What a Dockerfile's build does beyond Docker's. Each runs BuildKit, so each has many cases."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlot import Client, InvalidRequestError, OperationFailedError, Sandbox
from sandlot_shared.runtime.files import data_chunks
from sandlot_shared.store.state import workers
from tests.stacks import eventually, footprint
from tests.templates.conftest import PASSWORD, push
from tests.templates.images import save_image

SECRET, ARGUMENT = "a secret of the build", "a private argument"
ON_BASE = """\ufeff# syntax=docker/dockerfile:1
    from {tiny} as other
    run --mount=type=secret,id=token stat -c %s /run/secrets/token > length
    from base
    arg WHO=nobody
    env GREETING="hello"
    workdir /app
    run <<END
    mkdir /run/db; echo $(id -un) $LANG $PATH > built-as; od -An -N8 -tx8 /dev/urandom | tee stamp
END
    copy --from=other length copied
    copy verdict ./
    run echo "trying" && : $WHO && \\
        getent hosts $(cat verdict)
    workdir /etc
"""


def holds(disk, text):
    with disk.open("rb") as file:
        return any(text.encode() in data for _, data in data_chunks(file.fileno()))


def test_a_build_from_base_fails_by_name_and_then_goes_on_from_its_cache(
    cli, client, stack, tiny, tmp_path
):
    (tmp_path / "Dockerfile").write_bytes(ON_BASE.format(tiny=tiny).replace("\n", "\r\n").encode())
    (tmp_path / "verdict").write_text("forbidden.test")
    log, reserved = [], set()

    def on_log(text):
        if not log:
            reserved.update(each.memory_used_mib for each in stack.with_store(workers.list_workers))
        log.append(text)

    given = {"args": {"WHO": ARGUMENT}, "secrets": {"token": SECRET}}
    with pytest.raises(OperationFailedError) as error:
        client.templates.build("stages", tmp_path, on_log=on_log, **given)
    assert error.value.operation.error.message.splitlines()[:3] == [
        'line 13: run echo "trying" && : $WHO && getent hosts $(cat verdict): it exited with 2',
        "trying",
        "denied forbidden.test: the network mode is none",
    ]
    assert reserved == {1024} and "localhost" not in "".join(log)

    (tmp_path / "verdict").write_text("localhost")
    (tmp_path.parent / "token").write_text(SECRET)
    flags = (f"--build-arg=WHO={ARGUMENT}", "--secret=id=token,src=../token")
    second = cli("template", "build", "stages", ".", *flags)
    assert second.returncode == 0, second.stderr
    with Sandbox.create("stages", client=client) as box:
        assert box.source == "base_snapshot"
        assert box.files.read_text("/app/stamp").strip() in "".join(log)
        script = "echo $GREETING $PWD $(id -un) ${PATH%%:*} $(cat /app/{copied,built-as})"
        seen = box.run(f"{script}; stat -c %U /app /etc /run/db /app/copied", check=True).stdout
        assert seen.split() == [
            *(
                "hello",
                "/etc",
                "user",
                "/home/user/.local/bin",
                str(len(SECRET)),
                "root",
                "C.UTF-8",
                "/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            ),
            *("user", "root", "root", "root"),
        ]
    # Nearly all of that is the memory of the booted guest.
    assert client.templates.get("stages").versions[0].stored_bytes < 60 * 1024**2
    events = str(list(client.events()))
    assert SECRET not in events and ARGUMENT not in events
    disks = list(stack.data_dir.glob("worker/volume/steps/*.disk"))
    assert any(holds(each, "forbidden.test") for each in disks)
    assert not any(holds(each, SECRET) for each in disks)


def test_a_login_opens_one_registry_to_from_alone_and_a_shown_secret_is_not_kept(
    stack, tiny, locked_registry, tmp_path
):
    locked = push(save_image(tmp_path / "image.tar"), f"{locked_registry}/locked:1")
    dockerfile = f"""
        FROM {locked}
        RUN --mount=from={tiny},target=/other --mount=type=secret,id=token --network=host \\
            echo $(cat /run/secrets/token) >&2; wget -qO- http://127.0.0.1:773/v2/{tiny}/manifests/1
    """
    login = {"registry_user": "me", "registry_secret": "registry", "secrets": {"token": SECRET}}
    tenant_id = stack.cli("admin", "tenant", "create", "locksmith").stdout.strip()
    with Client(stack.url, stack.new_tenant("locksmith")) as client:
        client.secrets.put("registry", PASSWORD)
        with pytest.raises(InvalidRequestError, match="registry: name the one"):
            client.templates.build("own", dockerfile=dockerfile, **login)
        with pytest.raises(OperationFailedError, match=r"(?s)line 3: .*\n\*\*\*\n.*404 Not Found"):
            client.templates.build("own", dockerfile=dockerfile, registry=locked_registry, **login)
        events = str(list(client.events()))
    assert SECRET not in events and PASSWORD not in events
    owners = stack.data_dir.glob("worker/volume/steps/*.owner")
    disks = [each.with_suffix(".disk") for each in owners if each.read_text() == tenant_id]
    assert [holds(each, SECRET) for each in disks if each.exists()] == [False, False]


@pytest.mark.parametrize("content", [b"", b"no archive", b"x" * 10240])
def test_a_context_that_is_no_whole_archive_fails_at_once(api, content):
    body = {"dockerfile": "FROM base\nCOPY . /", "upload": "context"}
    build = api.post("/v1/templates/cut/builds", json=body).json()
    api.put(f"/v1/operations/{build['id']}/upload", content=content).raise_for_status()
    assert (
        "cut short" in api.get(f"/v1/operations/{build['id']}?wait=60").json()["error"]["message"]
    )


@pytest.mark.soak_only
def test_builds_share_a_cache_at_once_but_not_with_another_tenant(client, stack, tiny):
    dockerfile = f"FROM {tiny}\nRUN od -An -N8 -tx8 /dev/urandom > /stamp"

    def stamp(owner, name, **options):
        with Sandbox.create(
            owner.templates.build(name, dockerfile=dockerfile, **options), client=owner
        ) as box:
            return box.files.read_text("/stamp")

    first = stamp(client, "first")
    with Client(stack.url, stack.new_tenant("neighbour")) as other, ThreadPoolExecutor() as threads:
        stamps = list(threads.map(stamp, (client, client, other), "abc"))
    assert [each == first for each in stamps] == [True, True, False]
    assert stamp(client, "anew", use_cache=False) != first


@pytest.mark.soak_only
def test_buildkit_begins_again_after_its_workers_death_and_ends_with_a_cancel(api, stack):
    body = {"dockerfile": "FROM base\nRUN echo begun-$((1 + 1)); sleep 600"}
    vms = len(footprint(stack.data_dir).vmms)
    build = api.post("/v1/templates/endless/builds", json=body).json()

    def wait_for_step(times):
        with stack.client() as client:
            for event in client.events(follow=True, operation_id=build["id"]):
                assert event.type != "operation.failed", event
                if not (times := times - event.data.get("text", "").count("begun-2")):
                    return

    @eventually
    def nothing_is_left():
        assert len(footprint(stack.data_dir).vmms) <= vms
        assert not list(stack.data_dir.glob("worker/volume/drafts/build-*"))

    wait_for_step(1)
    stack.kill("worker")
    wait_for_step(2)
    assert api.post(f"/v1/operations/{build['id']}/cancel").json()["state"] == "canceled"
    nothing_is_left()
