"""A program that forks while its threads work, and checks each child's answers.

python -m tests.pool.forking MODEL BACKEND FORKS
"""

import faulthandler
import os
import sys
import threading
import time

from tokenlane import Renderer, Tokenizer

TEXTS = [f"lamp {i} owl 🦉 " * (1 + 40 * i) for i in range(8)]
LONG = "The quick brown fox, 20480 times.\n" * 4000


def work(renderer):
    tok = renderer.tokenizer
    return (
        tok.encode_batch(TEXTS),
        tok.encode(LONG),
        tok.encode(TEXTS[1], split_special_tokens=True),
        tok.encode_with_offsets(TEXTS[1]),
        tok.decode(range(300, 400)),
        [renderer.render([{"role": "user", "content": text}]).ids for text in TEXTS],
    )


def main(model, backend, forks):
    # Lazy, so that the first forks fall inside the load. The small cache keeps turning over.
    tok = Tokenizer.load(model, backend=backend, lazy=True)
    renderer, done, results = Renderer(tok, cache_bytes=40_000), threading.Event(), []

    def churn():
        results.append(work(renderer))
        while not done.is_set():
            work(renderer)

    def fork_and_check():
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            faulthandler.dump_traceback_later(40, exit=True)
            os.write(writer, str(hash(repr(work(renderer)))).encode())
            os._exit(0)
        os.close(writer)
        return child, reader

    threads = [threading.Thread(target=churn, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    children = []
    for pause in (0.002, 0.05):
        time.sleep(pause)
        children.append(fork_and_check())
    while not results and threads[0].is_alive():
        time.sleep(0.01)
    for _ in range(int(forks)):
        time.sleep(0.003)
        children.append(fork_and_check())
    done.set()
    for child, reader in children:
        assert os.waitpid(child, 0)[1] == 0, "a child hung or crashed"
        assert int(os.read(reader, 100)) == hash(repr(results[0]))
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
