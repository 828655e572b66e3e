"""The Compose file, as Compose renders it, with each service on a host of its own."""

import graphlib
import json
import subprocess

from msgspec.structs import replace

from tests.deploy.programs import CACHE, INFRA, busy_sandbox, tool


def test_its_services_work_together_and_a_stop_loses_nothing(site):
    given = {"POSTGRES_PASSWORD": "one", "S3_SECRET": "other", "SANDLOT_POOL_SIZE": "0"}
    passed_on = {
        "SANDLOT_CHECKPOINT_EVERY_S": ("api", "scheduler"),
        "SANDLOT_TENANT_QUEUE_LIMIT": ("api", "scheduler"),
        "SANDLOT_ALLOW_EMULATION": ("worker",),
        "SANDLOT_DISK_OVERCOMMIT": ("worker",),
    }
    given |= dict.fromkeys(passed_on, "700")
    config = ("--file", INFRA / "compose/compose.yaml", "config", "--format", "json")
    assert "is missing a value" in tool("docker-compose", *config, env={}, check=False).stderr
    rendered = tool("docker-compose", *config, env=given).stdout.replace("$$", "$")
    services = json.loads(rendered)["services"]
    for variable, readers in passed_on.items():
        assert {services[each]["environment"][variable] for each in readers} == {"700"}
    hosts = {name: site.host(name) for name in services}
    volumes = {"cache": CACHE, "/var/lib/sandlot-compose": site.data_folder("data"), "/dev": "/dev"}
    volumes |= {f"{e}-keys": site.new_folder(f"etc/{e}") for e in ("control", "nats", "worker")}

    def program(name):
        service = services[name]
        near = (
            e
            for e in services
            if services[e].get("networks", {}).keys() & service.get("networks", {}).keys()
        )
        places = {each: hosts[each].address for each in near}
        for volume in service.get("volumes", ()):
            source = volume["source"]
            places[volume["target"]] = volumes.get(source) or site.new_folder(f"volumes/{source}")
        if name == "keys":
            places["/etc/sandlot"] = site.folder / "etc"
        argv = [*(service.get("entrypoint") or ()), *service["command"]]
        return site.program(name, argv, service.get("environment", {}), places)

    needs = {name: service.get("depends_on", ()) for name, service in services.items()}
    order, running = list(graphlib.TopologicalSorter(needs).static_order()), {}
    site.start_postgres(hosts["postgres"])
    order.remove("postgres")

    def up():
        for name in order:
            if services[name]["restart"] == "no":
                site.run(hosts[name], program(name))
            elif name not in running:
                running[name] = site.start(hosts[name], program(name))

    up()
    issue = replace(program("api"), argv=["sandlot", "admin", "key", "create", "default"])
    url = f"http://{hosts['api'].address}:{services['api']['ports'][0]['target']}"
    box, is_whole = busy_sandbox(url, site.run(hosts["api"], issue))
    site.run(hosts["api"], replace(issue, argv=services["api"]["healthcheck"]["test"][1:]))
    box.snapshot()
    running.pop("worker").stop(timeout_s=120)
    assert box.info().state == "suspended"
    up()
    assert is_whole()


def test_local_disks_become_one_btrfs_once_and_none_in_use_is_overwritten(tmp_path):
    script = """
        set -eu
        for disk in a b c; do
            truncate -s 200M $disk.img
            ln -s $(losetup --find --show $disk.img) disk-$disk
        done
        trap 'umount data; losetup --detach $(realpath disk-a disk-b disk-c)' EXIT
        ln -s disk-a disk-again
        mkdir data
        mkfs.ext4 -q disk-c
        if "$0" data 'disk-[bc]' || "$0" data 'none*'; then exit 1; fi
        "$0" data 'disk-[ab]*' && echo kept > data/note
        "$0" data 'disk-[ab]*'
        umount data
        "$0" data 'disk-[ab]*'
        cat data/note
        blkid -p -o value -s TYPE disk-b disk-c
    """
    argv = ["unshare", "--mount", "sh", "-c", script, INFRA / "container/mount-disks"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split()[-3:] == ["kept", "btrfs", "ext4"], done.stderr
