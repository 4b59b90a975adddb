"""A radix trie of tokens, in which a prefix that many share is stored once.

Nodes never change. A change copies the path to the root and returns the new root, so it takes
effect by one assignment, and an interrupt cannot leave half of it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..disk.tier import Saved
from ..sequence import PagedSequence
from ..tokens import Tokens, common_length

_TOKEN_BYTES = 8


@dataclass(eq=False, slots=True)
class Entry:
    """An idle sequence. A match can go on from any length between `shortest` and its own."""

    sequence: PagedSequence
    shortest: int
    arrays_length: int  # the tokens that the caller's own arrays stand for, or 0 without any
    inserted_at: int
    used_at: int
    saved: Saved | None = None

    @property
    def is_being_saved(self) -> bool:
        """To drop it now would mean to wait for the disk."""
        return self.saved is not None and not self.saved.is_done


class Node:
    """Stands for the first `end` tokens, of which `edge` holds those that follow its parent's."""

    __slots__ = ("best", "children", "edge", "end", "entry", "size")

    def __init__(
        self, edge: bytes, end: int, entry: Entry | None, children: dict[bytes, "Node"]
    ) -> None:
        self.edge, self.end, self.entry, self.children = edge, end, entry, children
        self.size: int = sum(child.size for child in children.values()) + (entry is not None)
        # Of the entries here and below, the one that can go back furthest. Of equals it is the
        # newest, so that a prefix which all share does not keep old ones alive.
        entries = filter(None, [entry, *(child.best for child in children.values())])
        self.best: Entry | None = min(
            entries, key=lambda each: (each.shortest, -each.inserted_at), default=None
        )

    @property
    def is_covered(self) -> bool:
        """Whether an entry below this node can go back as far as its own can."""
        below = (child.best for child in self.children.values())
        shortest = self.entry.shortest if self.entry else self.end
        return any(best and best.shortest <= shortest for best in below)


Path = list[Node]  # from the root down

EMPTY = Node(b"", 0, None, {})


def walk(root: Node, tokens: Tokens) -> tuple[Path, int]:
    """The nodes that the tokens enter, and how many tokens they share with the last of those."""
    key, path, node = tokens.tobytes(), [root], root
    while True:
        start = node.end * _TOKEN_BYTES
        if (child := node.children.get(key[start : start + _TOKEN_BYTES])) is None:
            return path, node.end
        path.append(child)
        if not key.startswith(child.edge, start):
            edge = np.frombuffer(child.edge, np.int64)
            return path, node.end + common_length(edge, tokens[node.end :])
        node = child


def entry_at(root: Node, tokens: Tokens) -> Entry | None:
    path, shared = walk(root, tokens)
    return path[-1].entry if path[-1].end == shared == len(tokens) else None


def longest_resumable(path: Path, shared: int) -> tuple[int, Entry | None]:
    """The most of the `shared` tokens from which some entry can go on, and that entry."""
    for node in reversed(path):
        length = min(node.end, shared)
        entry = node.entry if node.entry and node.end == length else node.best
        if length and entry and entry.shortest <= length:
            return length, entry
    return 0, None


def with_entry(root: Node, tokens: Tokens, entry: Entry) -> Node:
    """It replaces an entry with the same tokens."""
    path, shared = walk(root, tokens)
    node = path[-1]
    if shared < node.end:
        cut = (shared - node.end) * _TOKEN_BYTES
        lower = Node(node.edge[cut:], node.end, node.entry, node.children)
        node = Node(node.edge[:cut], shared, None, {_first(lower): lower})
    if shared == len(tokens):
        return _replacing(path, Node(node.edge, shared, entry, node.children))
    leaf = Node(tokens[shared:].tobytes(), len(tokens), entry, {})
    return _replacing(
        path, Node(node.edge, shared, node.entry, node.children | {_first(leaf): leaf})
    )


def without_entry(path: Path) -> Node:
    """Removes the entry of the path's last node, and returns the new root."""
    node = path[-1]
    entry, children = None, node.children
    if not children:
        path, gone, node = path[:-1], node, path[-2]
        entry, children = node.entry, {k: c for k, c in node.children.items() if c is not gone}
    if entry is None and len(children) == 1 and len(path) > 1:
        (child,) = children.values()
        return _replacing(
            path, Node(node.edge + child.edge, child.end, child.entry, child.children)
        )
    return _replacing(path, Node(node.edge, node.end, entry, children))


class Parents(dict[Node, Node]):
    """Every node but the root, with its parent."""

    def __init__(self, root: Node) -> None:
        unvisited = [root]
        for node in unvisited:
            if node.children:
                self.update(dict.fromkeys(node.children.values(), node))
                unvisited += node.children.values()

    def entries(self) -> Iterator[tuple[Node, Entry]]:
        return ((node, node.entry) for node in self if node.entry)

    def path_to(self, node: Node) -> Path:
        path = [node]
        while path[-1] in self:
            path.append(self[path[-1]])
        return path[::-1]


def _replacing(path: Path, node: Node) -> Node:
    """The root of a trie that has `node` in place of the path's last."""
    for parent in reversed(path[:-1]):
        node = Node(parent.edge, parent.end, parent.entry, parent.children | {_first(node): node})
    return node


def _first(node: Node) -> bytes:
    return node.edge[:_TOKEN_BYTES]
