"""Statecharts that survive a crash: see docs/durable.md."""

from exeunt.durable._durable import Durable
from exeunt.durable._handle import Handle
from exeunt.durable._journal import RecoveryError

__all__ = ["Durable", "Handle", "RecoveryError"]
