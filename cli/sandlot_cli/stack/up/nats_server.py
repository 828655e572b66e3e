"""A private nats-server with JetStream, on loopback, that admits our accounts."""

import os
import shutil
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.stack.configuration import Leaf
from sandlot_cli.stack.host.files import make_folder, write_file
from sandlot_cli.stack.host.processes import FOLDER, NATS_USER, SYSTEM_PATH, Identity, Program
from sandlot_shared.bus.accounts import account_key, server_trust


def url(port: int) -> str:
    return f"nats://127.0.0.1:{port}"


def prepare(folder: Path, port: int, account_seed: str, leaf: Leaf | None = None) -> Program:
    """Writes the configuration into `folder`, and gives the program that keeps streams there."""
    binary = shutil.which("nats-server", path=SYSTEM_PATH)
    if binary is None:
        raise CliError("nats-server is not installed; run `sandlot up --install-deps`")
    user = NATS_USER if os.geteuid() == 0 else None
    make_folder(folder, 0o700, user)
    configuration = f'listen: "127.0.0.1:{port}"\n{server_trust(account_seed)}'
    if leaf:
        configuration += f"jetstream {{domain: {leaf.domain}}}\n"
        configuration += f"leafnodes {{{_leaf_link(folder, leaf, account_seed, user)}}}\n"
    write_file(folder / "server.conf", configuration, owner=user)
    return Program(
        name="nats",
        argv=[binary, "--config", f"{FOLDER}/server.conf", "--jetstream", "--store_dir", FOLDER],
        environ={"LEAF_CREDENTIALS": f"{FOLDER}/leaf.creds"},
        user=user,
        folder=str(folder),
    )


def _leaf_link(folder: Path, leaf: Leaf, account_seed: str, user: Identity | None) -> str:
    if leaf.hub_credentials is None:
        return f'listen: "127.0.0.1:{leaf.port}"'
    write_file(folder / "leaf.creds", leaf.hub_credentials, owner=user)
    remote = f'url: "{url(leaf.port)}", account: {account_key(account_seed)}'
    return f"remotes: [{{{remote}, credentials: $LEAF_CREDENTIALS}}]"
