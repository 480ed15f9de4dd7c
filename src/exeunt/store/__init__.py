"""Streams of JSON records on SQLite or PostgreSQL, each with one writer: see docs/durable.md."""

from exeunt.store._errors import AlreadyOwned, Fenced, StoreError
from exeunt.store._store import Store
from exeunt.store._stream import Stream

__all__ = ["AlreadyOwned", "Fenced", "Store", "StoreError", "Stream"]
