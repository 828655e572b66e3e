"""Keeps an error in one resource's step from stopping a pass over all."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from sandlot_shared.store import OUTAGES
from sandlot_shared.store.projections.capacity import Overbooked

log = structlog.get_logger()


@contextmanager
def error_boundary(target_id: str) -> Iterator[None]:
    try:
        yield
    except (*OUTAGES, Overbooked):
        raise  # These concern the whole pass.
    except Exception:
        log.exception("passed over a resource", target_id=target_id)
