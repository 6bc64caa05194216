"""The ids of an episode, as a tree in which no beginning is kept twice.

Ids are kept as the JSON that engines are sent, with a comma before each. So a prompt is joined from
its parts without touching one id.
"""

from msgspec import Struct


class Node(Struct, gc=False):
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


class Tree:
    def __init__(self) -> None:
        self._count = 0
        # Each node that has ids of its own, by where it leaves its base and by its first id.
        self._branches: dict[bytes, Node] = {}

    def add(self, json: bytes, after: Node | None = None, after_count: int = 0) -> Node:
        """A node for these ids. If they follow all the ids of a node, `after` is that one."""
        # A node that has no ids of its own ends somewhere inside its base.
        base = after.base if after and not after.own else after
        start = after.size if after else 0
        # So many bytes of the JSON are already in the tree.
        known = 0
        if base:
            known = _common_bytes(base.own[start - base.shared_bytes :], json)
        while known < len(json):
            child = self._branches.get(_branch(base, start + known, json, known))
            if child is None:
                break
            base = child
            known += _common_bytes(child.own, json[known : known + len(child.own) + 1])
        shared_count = after_count + json.count(b",", 0, known)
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
