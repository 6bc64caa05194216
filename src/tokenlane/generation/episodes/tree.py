"""The ids of an episode, as a tree in which no beginning is kept twice.

Ids are kept as the JSON that engines are sent, with a comma before each. So a prompt is joined from
its parts without touching one id.
"""

from msgspec import Struct


class Node(Struct):
    """The ids of one prompt and its reply: the first bytes of another node's, and then its own."""

    # Its place among the tree's nodes.
    number: int
    base: "Node | None"
    # How many bytes, and how many ids, come from the base.
    shared_bytes: int
    shared_count: int
    own: bytes

    @property
    def size(self) -> int:
        return self.shared_bytes + len(self.own)

    def json(self) -> bytes:
        parts = [self.own]
        node = self
        while base := node.base:
            parts.append(base.own[: node.shared_bytes - base.shared_bytes])
            node = base
        return b"".join(reversed(parts))

    def id_at(self, position: int) -> int:
        node = self
        while node.base and position < node.shared_count:
            node = node.base
        commas = position - node.shared_count + 1
        return int(node.own.split(b",", commas + 1)[commas])


class Tree:
    def __init__(self) -> None:
        self._count = 0
        # Each node that has ids of its own, by where it leaves its base and by its first id.
        self._branches: dict[bytes, Node] = {}

    def add_after(self, json: bytes, after: Node, count: int) -> Node:
        """A node for the `count` ids of another, followed by these."""
        # A node that has no ids of its own ends somewhere inside its base.
        return self._add(json, after if after.own else after.base, after.size, count)

    def add(self, json: bytes, near: Node | None) -> Node:
        """A node for these ids. If they begin as `near` does, that spares a walk from the root."""
        if near and near.base:
            start = near.shared_bytes
            if json.startswith(near.base.json()[:start]) and json.startswith(b",", start):
                return self._add(json[start:], near.base, start, near.shared_count)
        return self._add(json, None, 0, 0)

    def _add(self, json: bytes, base: Node | None, start: int, count: int) -> Node:
        """The JSON follows the first `count` ids of the base, which take `start` bytes."""
        # So many bytes of the JSON are in the tree already.
        known = _common_bytes(base.own[start - base.shared_bytes :], json) if base else 0
        while known < len(json):
            child = self._branches.get(_branch(base, start + known, json, known))
            if child is None:
                break
            base = child
            known += _common_bytes(child.own, json[known : known + len(child.own) + 1])
        shared_count = count + json.count(b",", 0, known)
        node = Node(self._count, base, start + known, shared_count, json[known:])
        self._count += 1
        if node.own:
            self._branches[_branch(base, start + known, json, known)] = node
        return node


def _branch(base: Node | None, shared_bytes: int, json: bytes, at: int) -> bytes:
    end = json.find(b",", at + 1)
    first_id = json[at:] if end < 0 else json[at:end]
    return b"%d %d%b" % (base.number if base else -1, shared_bytes, first_id)


def _common_bytes(first: bytes, second: bytes) -> int:
    """The length of the whole ids with which both begin."""
    size = min(len(first), len(second))
    # As numbers, two runs of bytes show their first difference with no loop in Python.
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    same = size - (difference.bit_length() + 7) // 8
    if first[same : same + 1] in b"," and second[same : same + 1] in b",":
        return same
    return first.rfind(b",", 0, same)
