"""Holding each sequence to a budget of tokens, by dropping those that get little attention."""

from .group import EvictingGroup
from .policy import Eviction, lay_out
from .step import EvictingStep, refuse_positional

__all__ = ["EvictingGroup", "EvictingStep", "Eviction", "lay_out", "refuse_positional"]
