"""Runs what a deployment's files describe as plain processes, with no container engine.

Paths and host names are translated to the test's own. Commands and settings stay as they are.
"""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from sandlot import Client, Sandbox
from sandlot_cli.stack.host.processes import SYSTEM_PATH, Program
from sandlot_cli.stack.up.plan import python_environ
from sandlot_shared.runtime.settings import HostSettings, load
from sandlot_worker.microvm.release import release_host
from scripts.tools import ensure_tool
from tests.chaos.database import postgres_on_the_bridge
from tests.chaos.hosts import Daemon, Host, bridged
from tests.prebuilt import share_datastore
from tests.stacks import eventually
from tests.support import DIRECT

INFRA = Path(__file__).parents[2] / "infra"
CACHE = load(HostSettings).cache_dir


def translated(text, places):
    """A name counts only where it is a host's: after //, @ or =, or as a whole value."""
    known = "|".join(map(re.escape, sorted(places, key=len, reverse=True))) or "$^"
    pattern = rf"(?:(?<=//)|(?<=[@= \"])|^)({known})(?!://)(?=[/:\s\";]|$)"
    return re.sub(pattern, lambda found: str(places[found[1]]), text)


def tool(name, *arguments, check=True, **options):
    argv = [ensure_tool(name), *map(str, arguments)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=300, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


class Site:
    """Hosts on a bridge with no route out."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self._hosts, self._daemons = [], []

    def host(self, name):
        self._hosts.append(host := Host(name, 10 + len(self._hosts)))
        self.cleanup.callback(host.close)
        return host

    def new_folder(self, name):
        (folder := self.folder / name).mkdir(parents=True, exist_ok=True)
        return folder

    def data_folder(self, name, has_head_start=False):
        folder = self.new_folder(name)
        if has_head_start:
            share_datastore(folder, self.cleanup)
        self.cleanup.callback(release_host, HostSettings(data_dir=str(folder)))
        return folder

    def program(self, name, argv, environ, places):
        path = f"{Path(sys.executable).parent}:{ensure_tool('weed').parent}:{SYSTEM_PATH}"
        # Only paths: a service's name may also be a word of its command.
        paths = {key: value for key, value in places.items() if key.startswith("/")}
        argv = [translated(each, places if re.search("//|=", each) else paths) for each in argv]
        environ = {name: translated(value, places) for name, value in environ.items()}
        environ |= python_environ(os.environ) | {"PATH": path, "HOME": str(self.folder)}
        environ = {"SANDLOT_CACHE_DIR": CACHE} | environ | {"SANDLOT_ALLOW_EMULATION": "true"}
        return Program(name=name, argv=argv, environ=environ)

    def start(self, host, program):
        self._daemons.append(daemon := Daemon(host, program, self._log(host, program)))
        daemon.start()
        self.cleanup.callback(daemon.kill)
        return daemon

    def run(self, host, program):
        with host.entered():
            code, output = program.run()
        assert code == 0, output
        return output

    def start_postgres(self, host):
        return self.start(host, postgres_on_the_bridge(self.folder))

    def logs(self):
        return "\n".join(
            f"--- {each.log}\n{each.log.read_text()[-1500:]}" for each in self._daemons
        )

    def _log(self, host, program):
        return self.folder / f"{program.name}@{host.name}.log"


@contextmanager
def new_site():
    with bridged(), ExitStack() as cleanup:
        # Short, for sockets, and open to PostgreSQL's user.
        folder = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sandlot-", dir="/tmp"))
        )
        folder.chmod(0o711)
        site = Site(folder, cleanup)
        try:
            yield site
        finally:
            print(site.logs())


@eventually
def answers(url):
    answer = httpx.get(url, **DIRECT)
    assert answer.is_success, answer.text


def busy_sandbox(url, key):
    """One whose memory holds something, and a function that finds it still there."""
    answers(f"{url}/readyz")
    box = Sandbox.create(client=Client(url, key))
    box.run("echo kept > /dev/shm/note; sleep 999 &> /dev/null &", check=True)

    def is_whole():
        return box.run("cat /dev/shm/note; pgrep -c sleep").stdout == "kept\n1\n"

    return box, is_whole
