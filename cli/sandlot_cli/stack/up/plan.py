"""Turns the configuration into programs, each with its own user, variables and credentials."""

import shlex
import subprocess
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from msgspec import Struct, structs

from sandlot_cli.deploy import keyring
from sandlot_cli.errors import CliError
from sandlot_cli.stack import api_certificate, unprivileged
from sandlot_cli.stack.configuration import Configuration, ExternalSettings
from sandlot_cli.stack.host.files import make_folder, write_file
from sandlot_cli.stack.host.ports import free_port
from sandlot_cli.stack.host.privileges import is_site_variable, is_store_variable
from sandlot_cli.stack.host.processes import API_USER, SCHEDULER_USER, Identity, Program
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_cli.stack.up import nats_server, postgres
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import variable_name

# These go only to the processes that need them. Every other setting goes to all services.
_WITHHELD = {variable_name(field.name) for field in structs.fields(ExternalSettings)} | {
    "SANDLOT_API_KEY",
    "SANDLOT_URL",
    "SANDLOT_WORKER_KEY_FILE",
}
_CREDENTIALS = "SANDLOT_NATS_CREDENTIALS_FILE"
_SEED = "SANDLOT_NATS_ACCOUNT_SEED_FILE"
_OF_TENANTS = "SANDLOT_NATS_TENANTS_CREDENTIALS_FILE"


class Plan(Struct):
    programs: list[Program]

    def environ(self, name: str) -> dict[str, str]:
        return next(program.environ for program in self.programs if program.name == name)


def python_environ(environ: Mapping[str, str]) -> dict[str, str]:
    """What another process needs to import the same installation."""
    names = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "LD_LIBRARY_PATH")
    return {name: environ[name] for name in names if name in environ}


class Services:
    """Builds each service's `Program`, with its own user, home folder and secret files."""

    def __init__(
        self,
        configuration: Configuration,
        runtime: Runtime,
        nats_url: str,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._runtime, self._given = runtime, configuration.environ
        self.common = python_environ(self._given) | {
            name: value
            for name, value in self._given.items()
            if is_site_variable(name) or (name.startswith("SANDLOT_") and name not in _WITHHELD)
        }
        self.common |= {"SANDLOT_NATS_URL": nats_url, **(variables or {})}

    def program(
        self,
        name: str,
        user: Identity | None,
        files: Mapping[str, str | None],
        variables: Mapping[str, str],
    ) -> Program:
        """`files` has the content of each secret file, by the variable that is to name it."""
        home = make_folder(self._runtime.path / name, 0o700, user)
        environ = {**self.common, **variables, "HOME": str(home)}
        for variable, content in files.items():
            if content:
                environ[variable] = str(write_file(home / variable.lower(), content, owner=user))
        package = f"sandlot_{name}"
        if user and not self._is_open_to_others:
            return Program(name=name, argv=_unprivileged_argv(user, package), environ=environ)
        argv = [sys.executable, "-P", "-m", package]
        return Program(name=name, argv=argv, environ=environ, user=user)

    @cached_property
    def _is_open_to_others(self) -> bool:
        return _can_import(API_USER, self.common)

    def worker_programs(
        self,
        worker_id: str,
        key: bytes,
        credentials: Mapping[str, str | None],
        variables: Mapping[str, str] | None = None,
    ) -> list[Program]:
        own = {"SANDLOT_WORKER_ID": worker_id}
        store = {name: text for name, text in self._given.items() if is_store_variable(name)}
        files = {
            name: {"SANDLOT_WORKER_KEY_FILE": key.hex(), _CREDENTIALS: credentials[name]}
            for name in ("worker", "snapshotter")
        }
        return [
            self.program("worker", None, files["worker"], {**own, **(variables or {})}),
            self.program("snapshotter", None, files["snapshotter"], store | own),
        ]


def make_plan(
    configuration: Configuration, folder: DataFolder, runtime: Runtime, listen: str, worker_id: str
) -> Plan:
    external, region = configuration.external, configuration.region
    encryption_key = region_key(external, folder)
    account_seed = _account_seed(external, folder)
    programs = []
    if not (database_url := external.database_url):
        programs.append(postgres.prepare(folder.postgres, runtime.socket_dir))
        database_url = postgres.database_url(runtime.socket_dir)
    if not (nats_url := external.nats_url):
        assert account_seed is not None
        port = free_port()
        programs.append(nats_server.prepare(folder.nats, port, account_seed, configuration.leaf))
        nats_url = nats_server.url(port)
    services = Services(configuration, runtime, nats_url)
    credentials = {
        name: _credentials(external, account_seed, name, permissions)
        for name, permissions in (
            ("scheduler", subjects.scheduler_permissions(region)),
            ("worker", subjects.worker_permissions(region, worker_id)),
            ("snapshotter", subjects.snapshotter_permissions(region, worker_id)),
            ("api", subjects.api_permissions(region)),
        )
    }
    if path := external.nats_tenants_credentials_file:
        of_tenants: str | None = _read(_OF_TENANTS, path)
    else:
        of_tenants = account_seed and keyring.tenants_credentials(region, account_seed)
    control = {"SANDLOT_DATABASE_URL": database_url}
    key = {"SANDLOT_ENCRYPTION_KEY_FILE": encryption_key.hex()}
    peer_key = external.peer_key_file and keys.read_key(external.peer_key_file).hex()
    served = {"SANDLOT_LISTEN": listen}
    if external.tls:
        api_certificate.publish(runtime, external.tls)
        runtime.write_tls_files(external.tls)
        names = "SANDLOT_TLS_CERT_FILE", "SANDLOT_TLS_KEY_FILE"
        served |= dict.fromkeys(names, str(runtime.api_certificate))
    programs += [
        services.program(
            "scheduler",
            SCHEDULER_USER,
            {
                **key,
                _CREDENTIALS: credentials["scheduler"],
                _OF_TENANTS: of_tenants,
                _SEED: account_seed,
            },
            control,
        ),
        *services.worker_programs(
            worker_id, keys.worker_key(encryption_key, worker_id), credentials
        ),
        services.program(
            "api",
            API_USER,
            {**key, _CREDENTIALS: credentials["api"], "SANDLOT_PEER_KEY_FILE": peer_key},
            control | served,
        ),
    ]
    return Plan(programs)


def scheduler_credentials(configuration: Configuration) -> str | None:
    """For an outside NATS."""
    external, folder = configuration.external, DataFolder(Path(configuration.host.data_dir))
    permissions = subjects.scheduler_permissions(configuration.region)
    return _credentials(external, _account_seed(external, folder), "scheduler", permissions)


def region_key(external: ExternalSettings, folder: DataFolder) -> bytes:
    if external.encryption_key_file:
        return keys.read_key(external.encryption_key_file)
    if not folder.encryption_key.exists():
        write_file(folder.encryption_key, f"{keys.new_key().hex()}\n")
    return keys.read_key(folder.encryption_key)


def _account_seed(external: ExternalSettings, folder: DataFolder) -> str | None:
    if external.nats_url:
        path = external.nats_account_seed_file
        return _read(_SEED, path) if path else None
    if not folder.account_seed.exists():
        write_file(folder.account_seed, accounts.new_account_seed())
    return folder.account_seed.read_text()


def _credentials(
    external: ExternalSettings,
    account_seed: str | None,
    name: str,
    permissions: subjects.Permissions,
) -> str | None:
    if external.nats_credentials_file:
        return _read(_CREDENTIALS, external.nats_credentials_file)
    if account_seed is None:
        return None
    try:
        return accounts.issue_credentials(account_seed, name, permissions)
    except accounts.InvalidSeedError as error:
        raise CliError(f"SANDLOT_NATS_ACCOUNT_SEED_FILE: {error}") from None


def _read(variable: str, path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError as error:
        raise CliError(f"{variable}={path}: {error.strerror}") from None


def _unprivileged_argv(user: Identity, package: str) -> list[str]:
    if path := unprivileged.first_unreadable():
        raise CliError(
            f"the api and the scheduler never run as root, and other users cannot read {path}. "
            f"Run `chmod -R a+rX {shlex.quote(str(path))}`; the folders above it may stay closed"
        )
    # Without -s, root would run whatever the service had left in its own home's site-packages.
    python = [sys.executable, "-P", "-s", "-m", unprivileged.__name__]
    return [*python, str(user.uid), str(user.gid), package]


def _can_import(user: Identity, environ: dict[str, str]) -> bool:
    """False where Python or Sandlot is installed below a home that is closed to others."""
    statement = "import sandlot_api, sandlot_scheduler, sandlot_shared.runtime.settings"
    argv = [sys.executable, "-P", "-c", statement]
    probe = Program(name="probe", argv=argv, environ=environ, user=user)
    try:
        return probe.start(subprocess.DEVNULL).wait() == 0
    except PermissionError:
        return False
