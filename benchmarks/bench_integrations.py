"""The drop-in transformers tokenizer against the stock one."""

import copy
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, in_env, median_seconds, real_text

SIZE = 32 * 1024


def run(model: Path) -> Iterable[Row]:
    for work, (ours, theirs) in in_env("beside", measure, model).items():
        yield Row(work, 1e3 * ours, "transformers", 1e3 * theirs, "ms")


def measure(model: str) -> dict[str, list[float]]:
    from transformers import AutoTokenizer

    from tokenlane.integrations.transformers import wrap

    stock, text = AutoTokenizer.from_pretrained(model), real_text()
    ours = wrap(stock)
    warm_up, *long = (text[at : at + SIZE] for at in range(0, 8 * SIZE, SIZE))
    short = [text[at : at + 100] for at in range(0, 50_000, 100)]
    assert ours(warm_up, verbose=False) == stock(warm_up, verbose=False)
    works = {
        "__call__, 32 KB": (lambda tok, item: tok(item, verbose=False), long),
        "__call__, 100 characters": (lambda tok, item: tok(item), short),
        "__call__ with offsets, 100 characters": (
            lambda tok, item: tok(item, return_offsets_mapping=True),
            short,
        ),
        "copy.deepcopy": (lambda tok, _: copy.deepcopy(tok), range(3)),
    }
    return {
        work: [median_seconds(partial(function, tok), inputs) for tok in (ours, stock)]
        for work, (function, inputs) in works.items()
    }
