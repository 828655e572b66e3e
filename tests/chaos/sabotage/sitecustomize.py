"""Switches a safeguard off in the services, to show that the checker notices.

The product has no such switch: a run puts this folder on the services' PYTHONPATH.
"""

import os


def _without_the_lease():
    from msgspec.structs import replace

    from sandlot_worker.control.lease import Lease

    renew = Lease.renew
    Lease.renew = lambda lease, asked_at, reply: renew(
        lease, asked_at, replace(reply, lease_s=10**6, disowned={})
    )


def _without_reservations():
    from sandlot_shared.store.projections import capacity

    capacity.rows = lambda *_, **__: []


_SAFEGUARD = os.environ.get("SANDLOT_CHAOS_WITHOUT")
if _SAFEGUARD == "lease" and "SANDLOT_WORKER_KEY_FILE" in os.environ:
    _without_the_lease()
elif _SAFEGUARD == "reservations" and "SANDLOT_DATABASE_URL" in os.environ:
    _without_reservations()
