"""Dumps and loads a database with PostgreSQL's own programs."""

import asyncio
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from sandlot_cli.errors import CliError
from sandlot_cli.stack.up import postgres

_PASSWORD = re.compile(r"^(\w+://[^:/@]*):([^@/]*)(?=@)")
_PASSWORD_OPTION = re.compile(r"(?<=[?&])password=([^&]*)&?")
_PLAIN_WORD = re.compile(r"[a-z0-9.-]+")


def program(name: str) -> str:
    """The newest that is installed, since it must be no older than the server."""
    if found := postgres.newest_program(name) or shutil.which(name):
        return found
    raise CliError(f"{name} is not installed; install the package postgresql-client")


async def dump(database_url: str, snapshot: str, target: Path) -> None:
    """Dumps the database as the exported snapshot sees it."""
    options, environ = _connection(database_url)
    argv = [program("pg_dump"), "--format=custom", f"--snapshot={snapshot}", f"--file={target}"]
    child = await asyncio.create_subprocess_exec(
        *argv, *options, env=environ, stderr=subprocess.PIPE
    )
    try:
        _, errors = await child.communicate()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
        raise
    if child.returncode:
        raise CliError(f"could not dump the database: {errors.decode(errors='replace').strip()}")


def load(database_url: str, source: Path, database_id: str, backup_id: str) -> None:
    """Loads the dump and gives it its new id, in one transaction.

    So there is never a copy with the original's id, which could collect in the original's store.
    """
    if not (_PLAIN_WORD.fullmatch(database_id) and _PLAIN_WORD.fullmatch(backup_id)):
        raise CliError("the backup's description has an invalid id")
    options, environ = _connection(database_url)
    psql = [program("psql"), "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=on", *options]
    script = [program("pg_restore"), "--no-owner", "--no-acl", "--no-comments", "--file=-"]
    commit = f"UPDATE cell SET database_id = '{database_id}', restoring = '{backup_id}'; COMMIT;"
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with (
            subprocess.Popen(
                psql,
                0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=environ,
            ) as loader,
            suppress(BrokenPipeError),
        ):
            assert loader.stdin is not None
            is_sent = False
            loader.stdin.write(b"BEGIN;\n")
            if subprocess.call([*script, str(source)], stdout=loader.stdin, stderr=errors) == 0:
                # The script has emptied the search path.
                loader.stdin.write(f"\nRESET search_path; {commit}\n".encode())
                is_sent = True
        if loader.returncode or not is_sent:
            errors.seek(0)
            raise CliError(f"could not load the dump: {errors.read(2000).strip()}")


def _connection(database_url: str) -> tuple[list[str], dict[str, str]]:
    """The password goes into the environment, because every user can read a command line."""
    environ = dict(os.environ)
    if found := _PASSWORD.match(database_url):
        environ["PGPASSWORD"] = unquote(found[2])
        database_url = found[1] + database_url[found.end() :]
    if found := _PASSWORD_OPTION.search(database_url):
        environ["PGPASSWORD"] = unquote(found[1])
        database_url = _PASSWORD_OPTION.sub("", database_url).rstrip("?&")
    return ["--no-password", f"--dbname={database_url}"], environ
