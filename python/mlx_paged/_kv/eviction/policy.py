"""Which tokens stay, and where they go.

    slots:  | first | chosen | dropped: whole blocks | recent |

All tokens between the first and the recent ones compete for the chosen slots. A winner in the
dropped blocks takes the slot of a loser, and then those blocks leave the table. So few tokens move,
and the recent ones stay where they are, in order. The chosen ones need no order: a key carries its
position, and every later query sees them all.
"""

import bisect
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import mlx.core as mx

from ..._base.checks import expect_count
from ..._base.errors import argument_error

# An eviction frees the budget divided by this, so that few decode steps pay for one.
_FREED_DIVISOR = 8


@dataclass(frozen=True)
class Eviction:
    """A budget of tokens for each sequence, in each layer that has no window.

    A sequence that holds ``budget`` tokens or more is cut to about seven eighths of that before it
    grows again. Each KV head of each layer keeps the first tokens, the recent ones, and those
    between that got the most of its attention from the latest queries.

    Attributes:
        budget: The most tokens that a decoding sequence holds.
        first: How many tokens at the start always stay.
        recent: How many at the end always stay. Default: a quarter of ``budget``, or what a
            cache of four bits needs if that is more.
        queries: How many of the latest queries score the tokens; at most ``recent`` are used.
            With 0 nothing is scored, and the newest tokens stay.
    """

    budget: int
    _: KW_ONLY
    first: int = 4
    recent: int | None = None
    queries: int = 64

    def __post_init__(self) -> None:
        expect_count("Eviction", "budget", self.budget, least=1)
        expect_count("Eviction", "first", self.first, least=0)
        expect_count("Eviction", "queries", self.queries, least=0)
        if self.recent is not None:
            expect_count("Eviction", "recent", self.recent, least=1)


class SlotLayout(NamedTuple):
    """An `Eviction` in slots. The chosen ones run from `first` to `boundary`, a block's end."""

    budget: int
    first: int
    boundary: int
    recent: int
    queries: int


def lay_out(operation: str, eviction: Eviction, block_size: int, least_recent: int) -> SlotLayout:
    """Four bits need `least_recent` tokens in order at the end."""
    if not isinstance(eviction, Eviction):
        raise argument_error(
            operation,
            f"eviction must be an mp.Eviction, such as mp.Eviction(1024), but is {eviction!r}.",
            TypeError,
        )
    budget, first = int(eviction.budget), int(eviction.first)

    def recent_of(budget: int) -> int:
        return int(eviction.recent or max(budget // 4, least_recent))

    def boundary_of(budget: int) -> int:
        freed = max(budget // _FREED_DIVISOR, block_size)
        return (budget - freed - recent_of(budget)) // block_size * block_size

    recent, boundary = recent_of(budget), boundary_of(budget)
    if recent < least_recent:
        raise argument_error(
            operation,
            f"With four bits, eviction must keep at least {least_recent} recent tokens, but "
            f"recent is {recent}.",
        )
    if boundary < first:
        ample = 2 * (first + recent + 2 * block_size)
        least = bisect.bisect_left(range(ample), first, lo=budget, key=boundary_of)
        raise argument_error(
            operation,
            f"eviction.budget must be at least {least} tokens, but is {budget}. That is too small "
            f"for the first {first} in whole blocks of {block_size}, {recent_of(least)} recent "
            "ones, and those that an eviction frees.",
        )
    queries = min(int(eviction.queries), recent) if boundary > first else 0
    return SlotLayout(budget, first, boundary, recent, queries)


class Choice(NamedTuple):
    """The moves of an eviction, for each head. Indices count from the first chosen slot."""

    positions: mx.array  # [heads, chosen slots]: of the token that each will hold
    sources: mx.array  # [heads, moves]
    targets: mx.array  # likewise
    is_move: mx.array  # likewise; heads differ in how many tokens they move


def choose(mass: mx.array, positions: mx.array, count: int) -> Choice:
    """Keeps `count` of the `[heads, candidates]`, in the first `count` places."""
    by_age = mx.argsort(positions, axis=1)
    # Sorting is stable, so of equals the newer wins.
    ranked = mx.argsort(mx.take_along_axis(mass, by_age, axis=1), axis=1)
    winners = mx.take_along_axis(by_age, ranked[:, -count:], axis=1)
    stays = mx.put_along_axis(mx.zeros(mass.shape, mx.int32), winners, mx.array(1), axis=1)

    most = min(count, mass.shape[1] - count)
    targets = mx.argsort(stays[:, :count], axis=1)[:, :most]
    sources = mx.argsort(-stays[:, count:], axis=1)[:, :most] + count
    is_move = mx.take_along_axis(stays, targets, axis=1) == 0
    arriving = mx.take_along_axis(positions, mx.where(is_move, sources, targets), axis=1)
    kept = mx.put_along_axis(positions[:, :count], targets, arriving, axis=1)
    return Choice(kept, sources, targets, is_move)
