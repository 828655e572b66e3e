"""Options that several commands take."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, cast

from cyclopts import Parameter, validators

from sandlot import NotFoundError, Sandbox
from sandlot.options import CreateOptions, Network
from sandlot_cli.commands.timers import Timers
from sandlot_cli.errors import CliError
from sandlot_cli.output import warn
from sandlot_cli.progress_bar import progress_bar
from sandlot_shared.protocol import wire


def flag(summary: str, *, short: str | None = None) -> Any:
    return Parameter(help=summary, alias=short, negative=(), show_default=False)


def repeated(summary: str, metavar: str, *, short: str | None = None) -> Any:
    return Parameter(
        help=f"{summary} May be repeated.",
        alias=short,
        metavar=metavar,
        negative=(),
        json_list=False,
        show_default=False,
    )


Reference = Annotated[str, Parameter(help="An id, a name or a unique prefix of an id.")]
Record = Annotated[
    bool | None,
    Parameter(help="Keep commands and their output for `sandlot logs`.", show_default=False),
]
Json = Annotated[bool, flag("Print JSON.")]
Wait = Annotated[bool, Parameter(help="With --no-wait, print the operation's id and return.")]
Quiet = Annotated[bool, flag("Print ids only.", short="-q")]
Limit = Annotated[
    int | None, Parameter(alias="-n", help="At most this many.", validator=validators.Number(gte=1))
]
DiskOnly = Annotated[bool, flag("Store the disk alone: what starts from it boots.")]
NoMemory = Annotated[bool, flag("Boot from the disk alone: files stay, and processes do not.")]
NoEntrypoint = Annotated[bool, flag("Do not run the image's ENTRYPOINT and CMD.")]
RegistryLogin = Annotated[
    str | None, Parameter(help="A user, and the secret with its password.", metavar="USER:SECRET")
]
QueueTimeout = Annotated[
    float | None, Parameter(help="How long to wait for capacity.", metavar="SECONDS")
]
Regions = Annotated[str | None, Parameter(help="Span regions: all, or names such as eu,us.")]
User = Annotated[str | None, Parameter(alias="-u", help="The user inside the sandbox.")]
Service = Annotated[str | None, Parameter(help="In the container of this Compose service.")]
Env = Annotated[
    tuple[str, ...],
    repeated("Set a variable; NAME alone passes yours on.", "NAME[=VALUE]", short="-e"),
]
Actor = Annotated[str | None, Parameter(help="Only the events that the key of this id caused.")]
EventTypes = Annotated[
    tuple[str, ...], repeated("Only this type, such as sandbox.paused or 'command.*'.", "TYPE")
]
Since = Annotated[
    str | None, Parameter(help="A date or a time; by default the month's start, in UTC.")
]
Until = Annotated[str | None, Parameter(help="A date or a time; by default now.")]
MetadataFilter = Annotated[
    tuple[str, ...], repeated("Only sandboxes with this metadata.", "KEY=VALUE", short="-m")
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class NewSandbox:
    template: Annotated[str, Parameter(help="base, dev, docker, science or your own.")] = (
        wire.DEFAULT_TEMPLATE
    )
    image: Annotated[str | None, Parameter(help="Start from this OCI image.")] = None
    registry_login: RegistryLogin = None
    no_entrypoint: NoEntrypoint = False
    snapshot: Annotated[
        str | None, Parameter(help="Start from this snapshot, with its size and processes.")
    ] = None
    no_memory: NoMemory = False
    name: Annotated[str | None, Parameter(help="A name, unique among live sandboxes.")] = None
    cpus: Annotated[
        int | None, Parameter(help=f"Virtual CPUs; {wire.DEFAULT_CPUS} by default.")
    ] = None
    memory_mib: Annotated[
        int | None, Parameter(help="Memory, in MiB; by default the template's.")
    ] = None
    disk_mib: Annotated[
        int | None, Parameter(help="The root disk, in MiB; by default the template's.")
    ] = None
    volume: Annotated[
        tuple[str, ...], repeated("Mount a volume; :ro to read it.", "NAME:PATH[:ro]", short="-v")
    ] = ()
    env: Env = ()
    metadata: Annotated[
        tuple[str, ...], repeated("Label the sandbox.", "KEY=VALUE", short="-m")
    ] = ()
    queue_timeout: QueueTimeout = None
    region: Annotated[
        str | None,
        Parameter(help="By default the API's. Of eu,us, the first that is up and has room."),
    ] = None
    on_worker_lost: Annotated[
        wire.LossAction | None, Parameter(help="With restore, it goes back to its last snapshot.")
    ] = None
    record: Record = None

    def create(self, timers: Timers, network: Network | None, *, wait: bool = True) -> Sandbox:
        options = self.options(timers, network)
        with progress_bar() as on_progress:
            return Sandbox.create(
                self.template,
                wait=wait,
                on_progress=on_progress,
                on_log=None if self.template == wire.DEFAULT_TEMPLATE else _show_log,
                **options,
            )

    def options(self, timers: Timers, network: Network | None) -> CreateOptions:
        if self.no_memory and self.snapshot is None:
            raise CliError("--no-memory goes with --snapshot")
        user, secret = parse_registry_login(self.registry_login)
        regions = [] if self.region is None else [each.strip() for each in self.region.split(",")]
        options: CreateOptions = {
            "image": self.image,
            "registry_user": user,
            "registry_secret": secret,
            "entrypoint": False if self.no_entrypoint else None,
            "snapshot_id": self.snapshot,
            "memory": not self.no_memory,
            "name": self.name,
            "cpus": self.cpus,
            "memory_mib": self.memory_mib,
            "disk_mib": self.disk_mib,
            "volumes": [parse_mount(each) for each in self.volume] or None,
            "env": parse_env(self.env),
            "metadata": parse_metadata(self.metadata),
            "queue_timeout_s": self.queue_timeout,
            "region": regions[0] if len(regions) == 1 else None,
            "regions": regions if len(regions) > 1 else None,
            "on_worker_lost": self.on_worker_lost,
            "record": self.record,
            "network": network,
        }
        return cast(CreateOptions, options | timers.options())


def find_live_or_deleted(reference: str) -> Sandbox:
    """Of the deleted sandboxes that have had this name, it takes the newest."""
    try:
        return Sandbox.get(reference)
    except NotFoundError:
        if deleted := Sandbox.list(name=reference, include_deleted=True, limit=1):
            return Sandbox.get(deleted[0].id)
        raise


def _show_log(text: str) -> None:
    for line in text.splitlines():
        warn(line)


def parse_registry_login(login: str | None) -> tuple[str | None, str | None]:
    """The user, and the secret's name."""
    if login is None:
        return None, None
    user, _, secret = login.rpartition(":")
    if not (user and secret):
        raise CliError("--registry-login takes USER:SECRET, where SECRET is a stored secret's name")
    return user, secret


def parse_mount(text: str) -> wire.MountVolume:
    name, _, rest = text.partition(":")
    path, _, mode = rest.partition(":")
    if name.startswith(("/", ".", "~")):
        why = "a sandbox cannot mount a folder of this machine; see `sandlot volume --help`"
        raise CliError(f"--volume {text}: {why}")
    if not (name and path) or mode not in ("", "ro", "rw"):
        raise CliError(f"--volume {text}: write NAME:PATH, or NAME:PATH:ro")
    return wire.MountVolume(name, path, read_only=mode == "ro")


def parse_env(settings: Sequence[str]) -> dict[str, str]:
    env = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals and name not in os.environ:
            # Do not print text that does not look like a name: after `-e $TOKEN` it is a secret.
            name = name if re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) else "NAME"
            raise CliError(f"--env {name}: no such variable is set here; write {name}=VALUE")
        env[name] = value if equals else os.environ[name]
    return env


def parse_metadata(pairs: Sequence[str]) -> dict[str, str]:
    metadata: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise CliError(f"--metadata {pair}: write KEY=VALUE")
        # If the last value won, `rm` would delete sandboxes that do not match the first.
        if metadata.setdefault(key, value) != value:
            raise CliError(f"--metadata gives {key} two values")
    return metadata
