"""`sandlot admin kube`: what the Helm chart's pods run."""

import signal
from pathlib import Path

from cyclopts import App

from sandlot_cli.admin.access import with_store
from sandlot_cli.admin.deployment import DATABASE_PATIENCE_S, region_of_environment
from sandlot_cli.deploy import enrolment, keyring
from sandlot_cli.deploy.cluster import Cluster
from sandlot_cli.stack.files import write_file
from sandlot_shared import keys
from sandlot_shared.settings import split_address
from sandlot_shared.store import Store, tenants

app = App(name="kube", help="What the Helm chart's pods run.", show=False)


@app.command
def prepare(release: str, /, *, account: Path) -> None:
    """Make the release's secrets that are missing, migrate, and issue the first API key."""
    cluster = Cluster(account)
    files = keyring.of_region(region_of_environment(), cluster.read_secret(f"{release}-keys"))
    leaf = {"leaf.creds": files.pop("leaf.creds")}
    cluster.write_secret(f"{release}-keys", files)
    cluster.write_secret(f"{release}-leaf", leaf)
    cluster.write_secret(f"{release}-nats", {name: files[name] for name in keyring.NATS_FILES})
    tls_key = keys.derive(bytes.fromhex(files[keyring.KEY]), "enrolment")
    cluster.write_secret(f"{release}-enrolment", {"tls.key": tls_key.hex()})
    # One that was revoked stays so. Deleting the secret asks for another.
    has_key = bool(cluster.read_secret(f"{release}-api-key"))

    async def first_key(store: Store) -> None:
        if not has_key:
            issued = await tenants.issue_key(
                store, await tenants.ensure_tenant(store, tenants.FIRST_TENANT)
            )
            cluster.write_secret(f"{release}-api-key", {"key": issued.key})

    with_store(None, first_key, DATABASE_PATIENCE_S)
    print("The keys and the database are ready.")


@app.command
def enroller(*, listen: str, keys_dir: Path, tls_key: Path, user: str, account: Path) -> None:
    """Give the pods of this service account their nodes' credentials."""
    region = region_of_environment()

    def files_of(worker_id: str) -> dict[str, str]:
        key, seed = keys.read_key(keys_dir / keyring.KEY), (keys_dir / keyring.SEED).read_text()
        return keyring.of_worker(region, worker_id, key, seed)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    enrolment.serve(Cluster(account), split_address(listen), keys.read_key(tls_key), user, files_of)


@app.command
def enrol(url: str, /, *, tls_key: Path, token: Path, into: Path) -> None:
    """Fetch this node's credentials."""
    files = enrolment.enrol(url, keys.read_key(tls_key), token.read_text().strip())
    for name, text in files.items():
        write_file(into / Path(name).name, text)
    print(f"This is the worker {files['worker.id'].strip()}.")
