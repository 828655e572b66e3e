"""Sandboxes from images: the entrypoint, logins, saved boots, and a registry that is down."""

import hashlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from tarfile import REGTYPE

import httpx
import pytest

from sandlot import InvalidRequestError, OperationFailedError, Sandbox
from tests.stacks import eventually
from tests.templates.conftest import PASSWORD, push
from tests.templates.images import save_image, tar_of
from tests.templates.scripted_registry import error

RANDOM = "od -An -N8 -tx8 /dev/urandom"
# Like a database's, this entrypoint needs a variable, and then runs its arguments.
SCRIPT = b"""#!/bin/sh
[ -n "$PASSWORD" ] || { echo "PASSWORD is not set" >&2; exit 3; }
echo "$PASSWORD $FROM_IMAGE $(id -u) $PWD $(cat /etc/hostname)" >> /tmp/starts
echo serving; exec "$@"
"""


def service_image(path, **more):
    settings = {
        "Entrypoint": ["/enter"],
        "Cmd": ["sleep", "1000"],
        "Env": ["FROM_IMAGE=yes"],
        "User": "app",
        "Volumes": {"/var/lib/data": {}},
    }
    return save_image(path / "image.tar", tar_of(("enter", REGTYPE, SCRIPT)), **settings | more)


def starts(box, count=1):
    script = f"until [ $(cat /tmp/starts | wc -l) -ge {count} ]; do sleep 0.2; done"
    return box.run(f"{script}; cat /tmp/starts", timeout_s=120, check=True).stdout.splitlines()


def programs(box):
    return [each.argv[0] for each in box.commands()]


def test_later_creates_restore_and_share_nothing(cli, client, stack, locked_registry, tmp_path):
    name = push(service_image(tmp_path), f"{locked_registry}/service")
    client.secrets.put("login", PASSWORD)
    login = {"image": name, "registry_user": "me", "registry_secret": "login", "client": client}

    def look(password):
        with Sandbox.create(env={"PASSWORD": password}, **login) as box:
            assert starts(box) == [f"{password} yes 1200 / {box.id}"]
            return box.source, box.run(f"{RANDOM} && ls /var/lib/data", check=True).stdout

    with ThreadPoolExecutor(3) as threads:
        sources, randoms = zip(*threads.map(look, ["first-word", "b", "c"]), strict=True)
    assert sorted(sources) == ["base_snapshot", "base_snapshot", "boot"] and len(set(randoms)) == 3
    memories = list(stack.data_dir.glob("worker/volume/steps/*.boot/memory"))
    secrets = ("-e", "first-word", "-e", PASSWORD)
    assert memories and subprocess.run(["grep", "-qF", *secrets, *memories]).returncode == 1

    with Sandbox.create(env={"PASSWORD": "d"}, **login) as box:
        once = starts(box)
        box.suspend()
        box.wake()
        assert programs(box).count("/enter") == 1
        box.suspend()
        box.wake(memory=False)
        assert starts(box, 2) == once * 2

    arguments = ("create", "--image", name, "--registry-login", "me:login")
    with Sandbox.get(cli.text(*arguments).strip(), client=client) as box:
        (entrypoint,) = box.commands()
        result = box.command(entrypoint.id).wait()
        assert (result.exit_code, result.stderr) == (3, "PASSWORD is not set\n")

        @eventually
        def is_in_the_history():
            assert [each.data["exit_code"] for each in box.events(type="command.exited")] == [3]

        is_in_the_history()
    with Sandbox.get(cli.text(*arguments, "--no-entrypoint").strip(), client=client) as box:
        assert programs(box) == [] and PASSWORD not in box.run("env").stdout

    with pytest.raises(InvalidRequestError, match="no secret of this name"):
        Sandbox.create(**login | {"registry_secret": "missing"})
    with pytest.raises(InvalidRequestError, match="registry_user"):
        Sandbox.create(**login | {"image": None})
    raw = ["skopeo", "inspect", "--raw", "--tls-verify=false", f"--creds=me:{PASSWORD}"]
    digest = hashlib.sha256(subprocess.check_output([*raw, f"docker://{name}"])).hexdigest()
    with (
        type(client)(stack.url, stack.new_tenant("outsider")) as outsider,
        pytest.raises(OperationFailedError, match=r"(?i)unauthorized|authentication"),
    ):
        Sandbox.create(image=f"{name}@sha256:{digest}", client=outsider)


def test_a_templates_entrypoint_starts_at_each_create_or_is_saved_running(client, stack, tmp_path):
    archive = service_image(tmp_path, WorkingDir="/srv", Env=["FROM_IMAGE=yes", "PASSWORD=built"])
    version = client.templates.build("cold", archive=archive)
    with Sandbox.create("cold", client=client, env={"PASSWORD": "given"}) as box:
        assert (box.source, starts(box)) == ("base_snapshot", [f"given yes 1200 /srv {box.id}"])
        with box.fork()[0] as child:
            assert programs(child).count("/enter") == 1
        box.rollback(version.partition(":")[2])
        assert starts(box) == [f"given yes 1200 /srv {box.id}"]
    e2b_create = {"templateID": "cold", "allow_internet_access": False}
    with httpx.Client(base_url=stack.url, timeout=300, trust_env=False) as http:
        made = http.post("/sandboxes", json=e2b_create, headers={"X-API-Key": stack.api_key})
    with Sandbox.get(made.json()["sandboxID"], client=client) as box:
        assert programs(box) == []

    client.templates.build("warm", archive=archive, ready="[ -e /tmp/starts ]")
    with Sandbox.create("warm", client=client, env={"PASSWORD": "given"}) as box:
        assert programs(box) == ["/enter"] and starts(box)[0].startswith("built ")
    with Sandbox.create("warm", client=client, entrypoint=False) as box:
        assert (box.source, programs(box)) == ("boot", [])

    client.templates.build("off", archive=archive, entrypoint=False)
    with Sandbox.create("off", client=client) as box:
        assert programs(box) == []


def test_an_entrypoint_needs_no_shell(client, registry, tmp_path):
    without_shell = tar_of(("bin/.wh.sh", REGTYPE, b""))
    archive = save_image(tmp_path / "image.tar", without_shell, Cmd=["cat", "/etc/hostname"])
    with Sandbox.create(image=push(archive, f"{registry}/bare"), client=client) as box:
        assert box.command(box.commands()[0].id).wait().stdout == f"{box.id}\n"
        assert box.run(["ls", "/bin/sh"]).exit_code == 1


def test_a_damaged_boot_is_replaced(client, stack, tiny):
    def source():
        with Sandbox.create(image=tiny, client=client) as box:
            return box.source

    source()
    boots = stack.data_dir.glob("worker/volume/steps/*.boot")
    (max(boots, key=lambda each: each.stat().st_mtime) / "device-state").write_bytes(b"damaged")
    assert [source(), source()] == ["boot", "base_snapshot"]


def test_a_cached_image_starts_while_its_registry_is_unavailable(client, front, tiny):
    def starts_from(version):
        try:
            with Sandbox.create(image=f"{front.address}/tiny{version}", client=client):
                return True
        except OperationFailedError:
            return False

    raw = subprocess.check_output(
        ["skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{tiny}"]
    )
    assert starts_from(":1")
    down = error(503, "UNAVAILABLE", "down")
    for front.refusal in (down, error(429, "TOOMANYREQUESTS", "slow down")):
        assert starts_from(":1") and not starts_from(":never-seen")
    front.seen.clear()
    assert starts_from(f"@sha256:{hashlib.sha256(raw).hexdigest()}") and front.seen == []
    for refusal in (error(401, "UNAUTHORIZED", "log in"), error(404, "MANIFEST_UNKNOWN", "gone")):
        for front.refusal in (None, refusal, down):
            assert starts_from(":1") == (front.refusal is None)
