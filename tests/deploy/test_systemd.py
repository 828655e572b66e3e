"""The units, by systemd's own check, and with their commands run as they order them."""

import graphlib
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.release import release_host
from tests.deploy.programs import INFRA, answers, busy_sandbox

UNITS = INFRA / "systemd"
BIN = Path(sys.executable).parent


def read(path):
    values = defaultdict(list)
    for name, value in re.findall(r"^(\w+)=(.*)", path.read_text(), re.MULTILINE):
        values[name].append(value)
    return values


def test_systemd_finds_no_fault(tmp_path):
    for unit in (*UNITS.glob("*.service"), UNITS / "sandlot.target"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/sandlot/bin", str(BIN)))
    argv = ["systemd-analyze", "verify", *tmp_path.iterdir()]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and "sandlot" not in done.stderr, done.stderr


def test_a_restart_leaves_vms_running_and_a_shutdown_suspends_them(site):
    host, units = site.host("host"), {each.name: read(each) for each in UNITS.glob("*.service")}
    site.start_postgres(host)
    places = {
        "/opt/sandlot/bin": BIN,
        "/etc/sandlot": site.new_folder("etc"),
        "/var/lib/sandlot": site.data_folder("data"),
        "/var/lib/sandlot-nats": site.new_folder("nats"),
        "/run/postgresql": site.folder / "socket",
    }
    settings = {name: value for name, (value,) in read(UNITS / "sandlot.env").items()}

    def program(name, line):
        unit, own = units[name], site.new_folder(f"credentials/{name}")
        for credential, _, source in (each.partition(":") for each in unit["LoadCredential"]):
            shutil.copy(
                source.replace("/etc/sandlot", str(places["/etc/sandlot"])), own / credential
            )
        environ = settings | dict(e.replace("%d", str(own)).split("=") for e in unit["Environment"])
        environ = {key: environ[key] for key in environ if key not in unit["UnsetEnvironment"]}
        argv = shlex.split(re.sub(r"\$\{(\w+)}", lambda found: environ[found[1]], unit[line][0]))
        return site.program(name, argv, environ, places)

    after = {name: " ".join(unit["After"]).split() for name, unit in units.items()}
    order = [each for each in graphlib.TopologicalSorter(after).static_order() if each in units]
    running = {}

    def boot():
        for name in order:
            start = site.run if units[name]["Type"] == ["oneshot"] else site.start
            running[name] = start(host, program(name, "ExecStart"))

    def shut_down():
        for name in reversed(order):
            if units[name]["ExecStop"]:
                site.run(host, program(name, "ExecStop"))
            elif units[name]["Restart"]:
                running[name].stop()

    def admin(*arguments):
        api = running["sandlot-api.service"].program
        return site.run(host, replace(api, argv=[api.argv[0], "admin", *arguments]))

    boot()
    admin("migrate")
    key, url = admin("key", "create", "default"), f"http://{settings['SANDLOT_LISTEN']}"
    with host.entered():
        box, is_whole = busy_sandbox(url, key)
        assert units["sandlot-worker.service"]["KillMode"] == ["process"]
        running["sandlot-worker.service"].stop()
        running["sandlot-worker.service"].start()
        answers(f"{url}/readyz")
        assert is_whole() and not list(box.events(type="sandbox.suspended"))

        shut_down()
        release_host(HostSettings(data_dir=str(places["/var/lib/sandlot"])))
        boot()
        assert is_whole() and list(box.events(type="sandbox.suspended"))
