"""Switches a safeguard off, to show that the checker notices."""


async def _do_nothing(*_, **__):
    pass


def _lease():
    from msgspec.structs import replace

    from sandlot_worker.control.lease import Lease

    renew = Lease.renew
    Lease.renew = lambda lease, asked_at, reply: renew(
        lease, asked_at, replace(reply, lease_s=10**6, disowned={})
    )


def _reservations():
    from sandlot_shared.store.projections import capacity

    capacity.rows = lambda *_, **__: []


def _clock_check():
    from sandlot_scheduler.fleet import failover

    failover._LARGEST_JUMP_S = 10**6


def _fence():
    from sandlot_api.regions.fence import Fence

    Fence.require_sure = _do_nothing


def _revocation():
    from sandlot_shared.store.config import key_revocations

    key_revocations.enforce_merged = _do_nothing


def _one_writer():
    from sandlot_shared.domain.volume import decisions

    decisions.refuse_second_writer = lambda *_: None


_CONTROL = ("api", "scheduler")
SAFEGUARDS = {
    "lease": (_lease, ["worker"]),
    "reservations": (_reservations, _CONTROL),
    "clock-check": (_clock_check, ["scheduler"]),
    "fence": (_fence, ["api"]),
    "revocation": (_revocation, _CONTROL),
    "one-writer": (_one_writer, _CONTROL),
}


def switch_off(name, service):
    sabotage, services = SAFEGUARDS[name]
    if service in services:
        sabotage()
