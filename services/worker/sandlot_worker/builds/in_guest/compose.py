"""Drives Docker Compose for a build. Its result, or why it failed, goes to stdout.

`resolve FOLDER FILE` has Compose read the project, saves the result, and says what it needs.
`up FOLDER SECONDS` starts that, and returns once each container is ready or has finished.
"""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

_COMPOSE = "/usr/libexec/docker/cli-plugins/docker-compose"
_SAVED = "/etc/sandlot/compose"
_MODEL = f"{_SAVED}/compose.json"
_MAX_DOCKERFILE_BYTES = 512 * 1024
_LOG_LINES = 20
_POLL_S = 1
# A container without a health check is ready once it has used little CPU for this many polls in a
# row. Until then it may yet crash or finish. One that stays busy is ready after the longer time.
_QUIET_POLLS, _MAX_BUSY_S = 3, 30
_QUIET_SHARE = 0.1


def _fail(why: str) -> NoReturn:
    print(why)
    sys.exit(1)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _compose(*arguments: str) -> tuple[bytes, str | None]:
    """Returns Compose's output, and its last words if it failed."""
    command = [_COMPOSE, "--progress=plain", *arguments]
    with open(os.memfd_create("output"), "rb+") as output:
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE) as process:
            assert process.stderr is not None
            last = ""
            for line in process.stderr:
                _say(text := line.decode(errors="replace").rstrip())
                last = text or last
        output.seek(0)
        why = last or f"Compose ended with {process.returncode}; a larger memory_mib may help"
        return output.read(), why if process.returncode else None


def _engine(path: str) -> Any:
    connection = http.client.HTTPConnection("docker")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.connect("/run/docker.sock")
        connection.request("GET", path)
        return json.load(connection.getresponse())


def resolve(folder: str, file: str) -> None:
    path = os.path.normpath(os.path.join(folder, file))
    if not os.path.exists(path):
        _fail(f"the context has no {file}")
    # In a folder, Compose looks for its default names, and adds an override file.
    is_folder = os.path.isdir(path)
    os.chdir(start := path if is_folder else folder)
    os.environ["PWD"] = start
    output, why = _compose(*([] if is_folder else ["--file", path]), "config", "--format=json")
    if why:
        _fail(why)
    model = json.loads(output)
    if not (services := list((model.get("services") or {}).values())):
        _fail("it has no service, or each is in a profile that COMPOSE_PROFILES does not name")
    os.makedirs(_SAVED, 0o700)
    built = {each.get("image") for each in services if "build" in each}
    images, dockerfiles = {}, []
    for number, service in enumerate(services):
        # Compose has left out the services of other profiles.
        service.pop("profiles", None)
        if "build" in service:
            dockerfiles += _copy_dockerfile(service["build"], f"{_SAVED}/{number}.Dockerfile")
        elif (name := service["image"]) not in built:
            # Docker knows an image by its digest only if it has pulled it itself.
            repository, _, digest = name.partition("@")
            if digest:
                head, slash, last = repository.rpartition("/")
                service["image"] = f"{head}{slash}{last.split(':')[0]}:{digest.replace(':', '-')}"
            images[name] = service["image"]
    with open(_MODEL, "w", encoding="utf-8") as saved:
        json.dump(model, saved, ensure_ascii=False, indent=2)
    needs = {
        "folder": path if is_folder else os.path.dirname(path),
        "images": images,
        "has_builds": bool(built),
        "dockerfiles": dockerfiles,
    }
    print(json.dumps(needs))


def _copy_dockerfile(build: dict[str, Any], copy: str) -> list[str]:
    """Has the build use a copy, which the host may edit. Returns that, if there is a local file."""
    # `config` doubles each dollar sign, so that Compose can read its output again.
    original = os.path.join(build["context"], build.get("dockerfile", "")).replace("$$", "$")
    if not os.path.isfile(original) or os.path.getsize(original) > _MAX_DOCKERFILE_BYTES:
        return []
    _require_utf8(original)
    shutil.copyfile(original, copy)
    with suppress(FileNotFoundError):
        shutil.copyfile(f"{original}.dockerignore", f"{copy}.dockerignore")
    build["dockerfile"] = copy
    return [copy]


def _require_utf8(dockerfile: str) -> None:
    """BuildKit would replace other bytes in silence. In a comment that does no harm."""
    with open(dockerfile, "rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                if not line.lstrip().startswith(b"#"):
                    line.decode()
            except UnicodeDecodeError:
                _fail(f"line {number} of {dockerfile} is not in UTF-8; save the file as that")


class _Container:
    def __init__(self, listed: dict[str, Any]) -> None:
        self.service: str = listed["Labels"]["com.docker.compose.service"]
        self._id: str = listed["Id"]
        self._began_at = self._polled_at = time.monotonic()
        self._cpu_s, self._quiet_polls = 0.0, 0
        self._state: dict[str, Any] = {}

    @property
    def is_running(self) -> bool:
        return bool(self._state["Status"] == "running")

    @property
    def is_restarting(self) -> bool:
        return bool(self._state["Status"] == "restarting")

    @property
    def is_ready(self) -> bool:
        if not self.is_running:
            return bool(self._state["Status"] == "exited")
        if not os.path.exists(f"/proc/{self._state['Pid']}"):
            return False  # It has exited, and a busy dockerd has yet to notice.
        if health := self._state.get("Health"):
            return bool(health["Status"] == "healthy")
        return self._quiet_polls >= _QUIET_POLLS or self._polled_at - self._began_at > _MAX_BUSY_S

    @property
    def fault(self) -> str | None:
        state = self._state
        if state["Status"] in ("exited", "dead") and state["ExitCode"]:
            return "ran out of memory" if state["OOMKilled"] else f"exited with {state['ExitCode']}"
        if self.is_running and state.get("Health", {}).get("Status") == "unhealthy":
            return "is unhealthy"
        return f"cannot start: {state['Error']}" if state["Error"] else None

    def poll(self) -> None:
        earlier, self._state = self._state, _engine(f"/containers/{self._id}/json")["State"]
        now, cpu_s = time.monotonic(), self._cpu_s
        with suppress(OSError), open(f"/sys/fs/cgroup/docker/{self._id}/cpu.stat") as usage:
            cpu_s = int(usage.readline().split()[1]) / 1e6
        if self._state["StartedAt"] != earlier.get("StartedAt"):
            self._began_at, self._quiet_polls = now, 0
        elif cpu_s - self._cpu_s < _QUIET_SHARE * (now - self._polled_at):
            self._quiet_polls += 1
        else:
            self._quiet_polls = 0
        self._polled_at, self._cpu_s = now, cpu_s

    def fail(self) -> NoReturn:
        why = self.fault or f"keeps restarting, and exits with {self._state['ExitCode']}"
        _say(f"The end of the log of {self.service}:")
        subprocess.call(["docker", "logs", f"--tail={_LOG_LINES}", self._id], stdout=sys.stderr)
        for check in (self._state.get("Health", {}).get("Log") or [])[-1:]:
            _say(f"Its health check exited with {check['ExitCode']}: {check['Output'][-400:]}")
        _fail(f"the service {self.service} {why}")


def up(folder: str, patience_s: str) -> None:
    # Compose's own `--wait` fails for a service that exits with 0, unless another waits for that.
    options = ("--detach", "--no-build", "--pull=never")
    _, why = _compose("--file", _MODEL, "--project-directory", folder, "up", *options)
    with open(_MODEL, encoding="utf-8") as saved:
        project = json.load(saved)["name"]
    containers = [
        _Container(each)
        for each in _engine("/containers/json?all=1")
        if each["Labels"].get("com.docker.compose.project") == project
    ]
    deadline = time.monotonic() + float(patience_s)
    _say("Waiting until the services are ready")
    while True:
        # A service with a restart policy may crash until another is up.
        is_late = why or time.monotonic() > deadline
        for each in containers:
            each.poll()
            if each.fault or (each.is_restarting and is_late):
                each.fail()
        if why:
            _fail(why)
        if all(each.is_ready for each in containers):
            break
        time.sleep(_POLL_S)
    running = sorted({each.service for each in containers if each.is_running})
    for service in sorted({each.service for each in containers}):
        _say(f"{service} {'is ready' if service in running else 'has finished'}")
    print(*running)


if __name__ == "__main__":
    {"resolve": resolve, "up": up}[sys.argv[1]](*sys.argv[2:])
