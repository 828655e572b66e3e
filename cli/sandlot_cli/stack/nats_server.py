"""A private nats-server with JetStream, on loopback, that admits one account."""

import os
import shutil
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.stack.files import make_folder, write_file
from sandlot_cli.stack.processes import FOLDER, NATS_USER, SYSTEM_PATH, Program
from sandlot_shared.bus.accounts import server_trust


def url(port: int) -> str:
    return f"nats://127.0.0.1:{port}"


def prepare(folder: Path, port: int, account_seed: str) -> Program:
    """Writes the configuration into `folder`, and gives the program that keeps streams there."""
    binary = shutil.which("nats-server", path=SYSTEM_PATH)
    if binary is None:
        raise CliError("nats-server is not installed; run `sandlot up --install-deps`")
    user = NATS_USER if os.geteuid() == 0 else None
    make_folder(folder, 0o700, user)
    configuration = f'listen: "127.0.0.1:{port}"\n{server_trust(account_seed)}'
    write_file(folder / "server.conf", configuration, owner=user)
    return Program(
        name="nats",
        argv=[binary, "--config", f"{FOLDER}/server.conf", "--jetstream", "--store_dir", FOLDER],
        user=user,
        folder=str(folder),
    )
