"""`sandlot admin kube`: what the Helm chart's pods run."""

import signal
from pathlib import Path

from cyclopts import App

from sandlot_cli.admin.access import with_store
from sandlot_cli.admin.deployment import DATABASE_TIMEOUT_S, region_of_environment
from sandlot_cli.deploy import enrolment, keyring, nats_tls
from sandlot_cli.deploy.cluster import Cluster
from sandlot_cli.stack.host.files import write_file
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import split_address
from sandlot_shared.store import Store
from sandlot_shared.store.config import rekeying, revocations, tenants

app = App(name="kube", help="What the Helm chart's pods run.", show=False)


@app.command
def prepare(release: str, /, *, account: Path, nats_hosts: str = "") -> None:
    """Make the release's secrets that are missing, migrate, and issue the first API key."""
    cluster = Cluster(account)
    existing = cluster.read_secret(f"{release}-keys")
    # Turning TLS on restarts all NATS servers together, which a new trust.conf needs too.
    if nats_hosts and "ca.pem" not in cluster.read_secret(f"{release}-nats"):
        existing.pop("trust.conf", None)
    files = keyring.region_files(region_of_environment(), existing)
    tls = nats_tls.files(files[keyring.SEED], nats_hosts.split(",")) if nats_hosts else {}
    key, source = bytes.fromhex(files[keyring.KEY]), f"{keyring.KEY} of the secret {release}-keys"
    # Check the key before writing any secret, so that running pods never get a wrong key.
    with_store(None, lambda store: rekeying.check_key(store, key, source), DATABASE_TIMEOUT_S)
    leaf = {"leaf.creds": files.pop("leaf.creds")} | ({"ca.pem": tls["ca.pem"]} if tls else {})
    cluster.write_secret(f"{release}-keys", files)
    cluster.write_secret(f"{release}-leaf", leaf)
    cluster.write_secret(
        f"{release}-nats", {name: files[name] for name in keyring.NATS_FILES} | tls
    )
    tls_key = keys.derive(key, "enrolment")
    cluster.write_secret(f"{release}-enrolment", {"tls.key": tls_key.hex()})
    # A revoked API key is not replaced. To get a new one, delete the secret.
    has_key = bool(cluster.read_secret(f"{release}-api-key"))

    async def first_key(store: Store) -> None:
        if not has_key:
            issued = await tenants.issue_key(
                store, await tenants.ensure_tenant(store, tenants.FIRST_TENANT)
            )
            cluster.write_secret(f"{release}-api-key", {"key": issued.key})

    with_store(None, first_key, DATABASE_TIMEOUT_S)
    print("The keys and the database are ready.")


@app.command
def enroller(*, listen: str, keys_dir: Path, tls_key: Path, user: str, account: Path) -> None:
    """Give the pods of this service account their nodes' credentials."""
    region = region_of_environment()

    def files_of(name: str) -> dict[str, str]:
        worker_id = with_store(None, lambda store: revocations.usable_worker_id(store, name))
        key, seed = keys.read_key(keys_dir / keyring.KEY), (keys_dir / keyring.SEED).read_text()
        return keyring.worker_files(region, worker_id, key, seed)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    enrolment.serve(Cluster(account), split_address(listen), keys.read_key(tls_key), user, files_of)


@app.command
def enrol(url: str, /, *, tls_key: Path, token: Path, into: Path) -> None:
    """Fetch this node's credentials."""
    files = enrolment.enrol(url, keys.read_key(tls_key), token.read_text().strip())
    for name, text in files.items():
        write_file(into / Path(name).name, text)
    print(f"This is the worker {files['worker.id'].strip()}.")
