"""The elastic states that need no framework."""

from sirtaki.elastic import ObjectState, State

__all__ = ["ObjectState", "State"]
