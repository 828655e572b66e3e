"""Finds a service's container in the files of dockerd and containerd.

Asking dockerd instead would stall the agent for as long as dockerd is busy.
"""

import json
import os
from contextlib import suppress
from typing import Any

from sandlot_guest import errors
from sandlot_guest.errors import RequestError, printable
from sandlot_guest.services.container import Container

_CONTAINERS = "/var/lib/docker/containers"
_BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/moby"
_LABEL = "com.docker.compose."


class _Listing:
    """What dockerd has noted of one container."""

    def __init__(self, noted: Any) -> None:
        labels, state = noted["Config"]["Labels"] or {}, noted["State"]
        self.id: str = noted["ID"]
        self.name: str = noted["Name"].lstrip("/")
        self.user: str = noted["Config"]["User"]
        # `docker compose run` makes one-off containers, which do not stand for their service.
        is_service = labels.get(f"{_LABEL}oneoff") == "False"
        self.service: str = labels.get(f"{_LABEL}service", "") if is_service else ""
        self.project: str = labels.get(f"{_LABEL}project", "")
        self.pid: int = state["Pid"]
        self.halt = "" if state["Running"] else f"exited with {state['ExitCode']}"
        if state["Paused"] or state["Restarting"]:
            self.halt = "paused" if state["Paused"] else "restarting"


def find(service: bytes) -> Container:
    """Takes a service, or the name of one of its containers. The caller closes the result."""
    name, listings = printable(service), _listings()
    found = [each for each in listings if each.service == name]
    found = found or [each for each in listings if each.name == name]
    running = [each for each in found if not each.halt]
    if len({each.project for each in running}) > 1:
        names = ", ".join(each.name for each in running)
        message = f"service: several projects have {name}; give one of {names}"
        raise RequestError(errors.INVALID_REQUEST, message)
    for each in running:
        # It may have stopped since dockerd made its note.
        with suppress(FileNotFoundError, ProcessLookupError):
            process = _read(f"{_BUNDLES}/{each.id}/config.json")["process"]
            return Container(service, each.id, each.pid, each.user.encode(), process)
        each.halt = "stopped"
    # A service counts as running if one of its containers is.
    states = {each.service: each.halt for each in listings}
    states |= {each.service: "" for each in listings if not each.halt}
    known = ", ".join(f"{each} ({halt})" if halt else each for each, halt in sorted(states.items()))
    problem = f"{name} is not running" if found else f"there is no service {name}"
    others = f"the services are {known}" if known else "this sandbox has no Compose project"
    raise RequestError(errors.INVALID_REQUEST, f"service: {problem}; {others}")


def _listings() -> list[_Listing]:
    listings = []
    for folder in os.listdir(_CONTAINERS) if os.access(_CONTAINERS, os.F_OK) else ():
        # A container that is being made or removed has no such file.
        with suppress(FileNotFoundError):
            listings.append(_Listing(_read(f"{_CONTAINERS}/{folder}/config.v2.json")))
    # Replicas' names end in their numbers, so this puts the first one first.
    listings.sort(key=lambda each: (len(each.name), each.name))
    return [each for each in listings if each.service]


def _read(path: str) -> Any:
    with open(path, "rb") as file:
        return json.loads(file.read().decode(errors="replace"))
