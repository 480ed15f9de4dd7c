"""Actors on a Ray cluster. This needs the extra `ray`."""

from exeunt._placement.ray.placement import OnRay

__all__ = ["OnRay"]
