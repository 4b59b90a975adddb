"""Sequences that no request is using, found again by their tokens."""

from .cache import PrefixCache, PrefixMatch

__all__ = ["PrefixCache", "PrefixMatch"]
