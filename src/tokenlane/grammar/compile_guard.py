"""A first compile of a large grammar, in a process that can be lost.

llguidance recurses along references, so a long chain of them overflows the stack, and some
grammars take minutes. Neither can be caught or cancelled inside our own process. The child runs
this file as a script, and imports nothing of tokenlane's.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

CPU_SECONDS = 2
_WALL_SECONDS = 30
# Well under any thread's own, so that what passes here has room to spare.
_STACK_BYTES = 2 * 2**20


def survives(grammars: list[str], vocab_size: int, added_ids: Mapping[str, int]) -> bool:
    """Whether each compiles in time. It may end in a refusal: the real compile explains that."""
    given = json.dumps([sys.path, grammars, vocab_size, dict(added_ids)], default=str).encode()
    command = [sys.executable, "-I", "-S", __file__]
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=_WALL_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


class _Bytes:
    """A cheap vocabulary: the added tokens in their places, and single bytes."""

    bos_token_id = None

    def __init__(self, vocab_size: int, added_ids: Mapping[str, int]) -> None:
        self.tokens = [b""] * vocab_size + [bytes([byte]) for byte in range(255)] + [b"end"]
        for content, token_id in added_ids.items():
            self.tokens[token_id] = content.encode()
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [*added_ids.values(), self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []


def _main() -> None:
    sys.path[:], grammars, vocab_size, added_ids = json.load(sys.stdin)
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    vocabulary = LLTokenizer(TokenizerWrapper(_Bytes(vocab_size, added_ids)), slices=[])
    threading.stack_size(_STACK_BYTES)

    def compile_one(grammar: str) -> None:
        LLMatcher(vocabulary, grammar, log_level=0).compute_bitmask()

    for grammar in grammars:
        work = threading.Thread(target=compile_one, args=(grammar,))
        limit = time.process_time() + CPU_SECONDS
        work.start()
        while work.is_alive() and time.process_time() < limit:
            work.join(0.05)
        if work.is_alive():
            os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _main()
