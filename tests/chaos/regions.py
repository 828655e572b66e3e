"""Two regions that act as one service: a redundant one, and a small one whose NATS dials it."""

import os
from contextlib import contextmanager

from sandlot_cli.stack.host.processes import NATS_USER
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.runtime import keys
from tests.chaos.fleet import Fleet
from tests.chaos.site import open_site

_LEAF_PORT = 7422


@contextmanager
def running_regions(folder, workers, slots, environ):
    """The first is the tenant's home, and has `workers`. The second has one worker less."""
    with open_site(folder) as site:
        big = Fleet(site, slots, environ, "big")
        small = Fleet(site, slots, environ, "small", is_redundant=False)
        fleets = big, small
        keys.write_key(folder / "peer.key", keys.new_key())
        stores = (f"{each.region}={each.bucket['SANDLOT_STORE_URL']}" for each in fleets)
        shared = {
            "SANDLOT_REGIONS": ",".join(f"{each.region}={each.urls[0]}" for each in fleets),
            "SANDLOT_PEER_KEY_FILE": str(folder / "peer.key"),
            "SANDLOT_PEER_STORES": ",".join(stores),
        }
        for fleet in fleets:
            fleet.extra_environ |= shared
        big.start(f"port: {_LEAF_PORT}")
        small.start(_dialing(big, small))
        big.api_key = small.api_key = big.new_tenant("default")
        for fleet, count in (big, workers), (small, workers - 1):
            for _ in range(count):
                fleet.add_worker()
            fleet.wait_until_ready()
            fleet.operator_key = fleet.admin("operator-key", "create").stdout.strip()
            fleet.database.note_true_times()
        yield fleets


def _dialing(hub, leaf):
    """The `leafnodes` block of the leaf's NATS."""
    path = leaf.site.scratch_folder() / "leaf.creds"
    allowed = subjects.leaf_permissions()
    path.write_text(accounts.issue_credentials(hub.account_seed, leaf.region, allowed))
    os.chown(path.parent, NATS_USER.uid, NATS_USER.gid)
    urls = ",".join(f'"nats://{each.address}:{_LEAF_PORT}"' for each in hub.bus_hosts)
    account = accounts.account_key(leaf.account_seed)
    return f'remotes: [{{urls: [{urls}], account: {account}, credentials: "{path}"}}]'
