"""A private PostgreSQL cluster from the host's binaries, reached by a Unix socket alone."""

import os
import pwd
import shutil
import signal
from pathlib import Path
from urllib.parse import quote

from sandlot_cli.errors import CliError
from sandlot_cli.stack.host.files import make_folder, write_file
from sandlot_cli.stack.host.processes import DATABASE_CLIENTS_GID, FOLDER, Identity, Program

_VERSIONS = Path("/usr/lib/postgresql")
# The socket's folder decides who may connect. The services' role is no superuser.
_ACCESS = "local all sandlot trust\nlocal all all peer\n"
_CREATE = "CREATE ROLE sandlot LOGIN CREATEDB\nCREATE DATABASE sandlot OWNER sandlot\n"


def installed_versions() -> list[str]:
    """The major versions that have a server, oldest first."""
    return sorted((path.parts[-3] for path in _VERSIONS.glob("*/bin/postgres")), key=float)


def newest_program(name: str) -> str | None:
    paths = sorted(_VERSIONS.glob(f"*/bin/{name}"), key=lambda path: float(path.parts[-3]))
    return str(paths[-1]) if paths else None


def database_url(socket_dir: Path, database: str = "sandlot") -> str:
    return f"postgresql://sandlot@/{database}?host={quote(str(socket_dir))}&port=5432"


def prepare(cluster: Path, socket_dir: Path) -> Program:
    """Makes the cluster if it is new, and gives the program that serves it."""
    user = _user()
    if not cluster.exists():
        _create(cluster, user)
    version = (cluster / "PG_VERSION").read_text().strip()
    if version not in installed_versions():
        raise CliError(f"the database in {cluster} needs the package postgresql-{version}")
    make_folder(socket_dir, 0o750, user and Identity(user.uid, DATABASE_CLIENTS_GID))
    settings = ["listen_addresses=", "port=5432", f"unix_socket_directories={socket_dir}"]
    return Program(
        name="postgres",
        argv=[_binary(version, "postgres"), "-D", FOLDER, *(f"--{item}" for item in settings)],
        user=user,
        folder=str(cluster),
        # On SIGTERM it would wait for every client to leave.
        stop_signal=signal.SIGINT.value,
    )


def _create(cluster: Path, user: Identity | None) -> None:
    if not (versions := installed_versions()):
        raise CliError("PostgreSQL is not installed; run `sandlot up --install-deps`")
    # Build it under another name and rename it, so an interruption leaves no half-made cluster.
    draft = cluster.with_name(f"{cluster.name}.new")
    shutil.rmtree(draft, ignore_errors=True)
    make_folder(draft, 0o700, user)

    def run(name: str, *arguments: str, stdin: str = "") -> None:
        argv = [_binary(versions[-1], name), *arguments]
        code, output = Program(name=name, argv=argv, user=user, folder=str(draft)).run(stdin)
        if code:
            raise CliError(f"could not create the database in {cluster}:\n{output}")

    run("initdb", "-D", FOLDER, "--encoding=UTF8", "--locale=C", "--auth=peer")
    run("postgres", "--single", "-D", FOLDER, "--exit_on_error=on", "postgres", stdin=_CREATE)
    write_file(draft / "pg_hba.conf", _ACCESS, owner=user)
    draft.rename(cluster)


def _binary(version: str, name: str) -> str:
    return str(_VERSIONS / version / "bin" / name)


def _user() -> Identity | None:
    """PostgreSQL refuses root, and `initdb` refuses a uid without a name."""
    if os.geteuid() != 0:
        return None
    try:
        account = pwd.getpwnam("postgres")
    except KeyError:
        account = pwd.getpwnam("nobody")
    return Identity(account.pw_uid, account.pw_gid)
