"""Dividing a byte budget among the pools."""

import os

import mlx.core as mx

from .blocks import BlockGroup

# The default budget, as a fraction of free memory. The rest is for activations, and for the second
# copy of a layer's pool while it is resized.
_DEFAULT_FRACTION = 0.75

# A pool shrinks only when it is this many times too large, so that it does not go back and forth.
_OVERSIZE = 3


class OutOfBlocksError(MemoryError):
    """The blocks that a call needs do not fit in ``max_bytes``. No sequence was changed."""


def default_budget() -> int:
    info = mx.device_info(mx.default_device())
    total = (
        info.get("max_recommended_working_set_size")
        or info.get("total_memory")
        or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    return max(int((int(total) - mx.get_active_memory()) * _DEFAULT_FRACTION), 0)


def bytes_of(groups: list[BlockGroup], blocks: list[int]) -> int:
    return sum(group.block_bytes * count for group, count in zip(groups, blocks, strict=True))


def fit_pools(groups: list[BlockGroup], demands: list[int], max_bytes: int) -> None:
    """Gives each group room for its demand. The demands together must fit in `max_bytes`."""
    sizes = [_wanted_size(group, demand) for group, demand in zip(groups, demands, strict=True)]
    if sizes == [group.capacity for group in groups]:
        return
    if (wanted := bytes_of(groups, sizes)) > max_bytes:
        # Headroom is cut in proportion, and that takes free blocks from one group for another.
        needed = bytes_of(groups, demands)
        sizes = [
            demand + (size - demand) * (max_bytes - needed) // (wanted - needed)
            for size, demand in zip(sizes, demands, strict=True)
        ]
    shrinking_first = sorted(zip(groups, sizes, strict=True), key=lambda p: p[1] > p[0].capacity)
    for group, size in shrinking_first:
        group.resize(size)


def _wanted_size(group: BlockGroup, demand: int) -> int:
    roomy = group.with_headroom(demand)
    return group.capacity if demand <= group.capacity <= _OVERSIZE * roomy else roomy
