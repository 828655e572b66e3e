"""The event store and its projections, in PostgreSQL."""

from sandlot_shared.store.connect import open_store
from sandlot_shared.store.database import OUTAGES, Store

__all__ = ["OUTAGES", "Store", "open_store"]
