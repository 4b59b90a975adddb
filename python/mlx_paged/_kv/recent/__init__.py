"""Beside a 4-bit cache, an exact copy of each sequence's latest tokens, which matter most."""

from .group import RECENT_TOKENS, RecentGroup, layer_of
from .step import TieredStep, recent_step

__all__ = ["RECENT_TOKENS", "RecentGroup", "TieredStep", "layer_of", "recent_step"]
