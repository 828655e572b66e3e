"""The event store and its projections, in PostgreSQL."""

from sandlot_shared.store.database import OUTAGES, Store, open_store

__all__ = ["OUTAGES", "Store", "open_store"]
