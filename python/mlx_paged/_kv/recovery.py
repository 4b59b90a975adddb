"""Makes the pools usable again after an interrupt, a failed evaluation or a change of thread.

The ledger itself mends only the counts on the host, which any thread can do. What is mended here
needs MLX, so only the thread that runs steps may do it.
"""

import threading

import mlx.core as mx

from .blocks import BlockGroup
from .ledger import Key, Ledger, locked
from .states import StateGroup

_LEFT_BY_A_THREAD = (
    "another thread left its last step unevaluated, and MLX evaluates arrays only on the thread "
    "that made them. Start a new one, and call mx.eval before a sequence changes threads."
)


class RecoveringLedger(Ledger):
    """A subclass, since a recovery must hold the ledger's lock and be repaired by its flags."""

    def __init__(self, groups: list[BlockGroup], states: StateGroup) -> None:
        super().__init__(groups, states)
        self._thread = threading.current_thread()

    def finish_writes(self) -> None:
        """Waits for the pools, so that the host can read and write them."""
        self.claim()
        self.drop_failed(wait=True)
        mx.eval(self._arrays())
        for group in self.groups:
            group.pools.map_to_host()

    def claim(self) -> None:
        """Makes the pools ready for this thread."""
        if (
            self._is_changing
            or self._needs_repair
            or self._thread is not threading.current_thread()
        ):
            self._recover()

    def drop_failed(self, wait: bool = False) -> bool:
        """Evaluates the pools' pending work. If it fails, drops its sequences and returns True.

        A failed graph stays in the pools' arrays, and would fail all later work on them. MLX tells
        nobody but the caller who evaluated it, so this is the only way to find out.
        """
        self.flush()
        self.stepping = []
        if (error := _failure_of(self._arrays(), wait)) is None:
            return False
        if self._thread is not threading.current_thread():
            self._drop_unevaluated(_LEFT_BY_A_THREAD)
        elif _failure_of(self._arrays()) is None:
            # A second evaluation succeeds, so nothing shows which sequences the failure spoiled.
            raise error
        else:
            self._drop_unevaluated(f"its last step failed to evaluate ({error}). Start a new one.")
        return True

    @locked
    def _recover(self) -> None:
        self.drop_failed(wait=True)
        self._thread = threading.current_thread()
        if self._needs_repair:
            for writes in self._all_writes():
                writes.run_moves()
            self.flush()
            for group in self.groups:
                self._resize_pools(group, group.allocator.capacity)
            self._needs_repair = False

    @locked
    def _drop_unevaluated(self, reason: str) -> None:
        """Drops the sequences whose writes are lost, and no others, as with dense caches."""
        self.end_step()
        lost = self._unevaluated()
        for key in lost:
            key.loss = reason
        self._freed.extend(lost)
        self._settled()
        needed_repair, self._needs_repair = self._needs_repair, True
        for group in self.groups:
            self._forget_results(group)
            group.pools.abandon_pending(group.allocator.capacity)
        self._needs_repair = needed_repair

    def _unevaluated(self) -> list[Key]:
        lost = {
            writes
            for writes in self._all_writes()
            if len(writes.results) < self._layer_count or _failure_of(writes.results)
        }
        return [key for key, held in self.holdings.items() if held.writes in lost]

    def _arrays(self) -> list[mx.array]:
        return [array for group in self.groups for array in group.pools.arrays()]


def _failure_of(arrays: object, wait: bool = True) -> Exception | None:
    try:
        mx.async_eval(arrays)  # type: ignore[no-untyped-call]
        if wait:
            mx.eval(arrays)
    except Exception as error:  # a primitive may raise anything
        return error.with_traceback(None)  # which would keep the pools' old buffers alive
    return None
