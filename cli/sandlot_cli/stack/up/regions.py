"""`sandlot up --regions`: a whole stack for each region, all on this machine."""

import re
from pathlib import Path

from msgspec.structs import replace

from sandlot_cli.errors import CliError
from sandlot_cli.stack.configuration import Configuration, Leaf, configure
from sandlot_cli.stack.down import shutdown
from sandlot_cli.stack.host import ports
from sandlot_cli.stack.host.files import write_file
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.integrity import require_intact
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_cli.stack.up.launch import Launch, url_of
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.ids import REGION_PATTERN


def up_in_regions(first: Configuration, names: str, install_deps: bool) -> None:
    """Starts each region. The first gets the data folder, the address and the API key.

    The other regions' data folders are inside the first one's.
    """
    regions = _checked(first, names)
    hub = DataFolder(Path(first.host.data_dir))
    folders = {name: hub.other_regions / name for name in regions} | {regions[0]: hub.path}
    if Runtime(hub.path).is_running():
        if down := [name for name in regions if not Runtime(folders[name]).is_running()]:
            raise CliError(
                f"the stack runs without {down[0]}. If it was started with these regions, run "
                "`sandlot down` and then this again; otherwise give another --data-dir"
            )
        Launch(first).up(True, install_deps)
        return
    host, first_port = first.listen
    port_of = {name: ports.free_port(host) for name in regions}
    port_of[regions[0]] = first_port or port_of[regions[0]]
    for path in folders.values():
        require_intact(DataFolder(path), first)
    # Create all folders before any region starts, or a snapshotter would create its peers' stores.
    for name in regions:
        folders[name].mkdir(0o711, parents=True, exist_ok=True)
        DataFolder(folders[name]).claim()
    # It is kept, because E2B's tokens derive from it.
    if not (peer_key := hub.secrets / "peer.key").exists():
        write_file(peer_key, keys.new_key().hex())
    shared = {
        "SANDLOT_REGIONS": ",".join(
            f"{name}={url_of(host, port_of[name], first.external.tls)}" for name in regions
        ),
        "SANDLOT_PEER_STORES": ",".join(f"{n}={DataFolder(folders[n]).snapshots}" for n in regions),
        "SANDLOT_PEER_KEY_FILE": str(peer_key),
    }
    leaf_port = ports.free_port()
    for name in regions:
        environ = first.environ | shared | {"SANDLOT_REGION": name}
        if name != regions[0]:
            environ.pop("SANDLOT_METRICS_LISTEN", None)  # The first region already listens there.
        listen = ports.join_address(host, port_of[name])
        configuration = configure(folders[name], listen, environ=environ)
        configuration = replace(configuration, discards_secrets=first.discards_secrets)
        if name == regions[0]:
            configuration = replace(configuration, leaf=Leaf(name, leaf_port))
        else:
            # This region may have outlived the first one, and would keep the old addresses.
            if Runtime(folders[name]).path.exists():
                shutdown.stop_processes(Runtime(folders[name]))
            seed, allowed = hub.account_seed.read_text(), subjects.leaf_permissions()
            leaf = Leaf(name, leaf_port, accounts.issue_credentials(seed, name, allowed))
            configuration = replace(configuration, leaf=leaf, api_key=hub.api_key.read_text())
        print(f"The region {name}:", flush=True)
        Launch(configuration).up(True, install_deps)


def _checked(first: Configuration, names: str) -> list[str]:
    regions = [name.strip() for name in names.split(",")]
    if len(set(regions)) != len(regions) or len(regions) < 2:
        raise CliError("--regions takes two or more different names, as in eu,us")
    for name in regions:
        if name == "all" or not re.fullmatch(REGION_PATTERN, name):
            why = "up to 16 lower-case letters and digits, the first a letter, and not `all`"
            raise CliError(f"--regions: {name!r} cannot be a region's name, which is {why}")
    if (
        first.external.database_url
        or first.external.nats_url
        or "SANDLOT_STORE_URL" in first.environ
    ):
        raise CliError(
            "--regions gives each its own servers and store, so it takes no outside ones"
        )
    return regions
