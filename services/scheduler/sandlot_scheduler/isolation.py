"""Keeps one sandbox's trouble from stopping a pass over all."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.store import OUTAGES
from sandlot_shared.store.projections import Overbooked

log = structlog.get_logger()


@contextmanager
def isolated(sandbox: Sandbox) -> Iterator[None]:
    try:
        yield
    except (*OUTAGES, Overbooked):
        raise  # These concern the whole pass.
    except Exception:
        log.exception("passed over a sandbox", sandbox_id=sandbox.id)
