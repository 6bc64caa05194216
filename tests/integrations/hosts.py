"""Stock and wrapped transformers tokenizers, and what a caller can see of their results."""

import functools

from tests.support import folder

LONG = "The lamp, 20480 owls 🦉 and a  1. " * 40


def new_stock(name):
    from transformers import AutoTokenizer

    host = AutoTokenizer.from_pretrained(folder(name))
    host.pad_token = host.pad_token or host.eos_token
    return host


def wrap(host):
    """With its encoder loaded, so that short texts reach it too."""
    from tokenlane.integrations import transformers

    ours = transformers.wrap(host)
    ours(LONG, verbose=False)
    return ours


# Few at a time: a large vocabulary takes hundreds of megabytes.
@functools.lru_cache(3)
def pair(name):
    host = new_stock(name)
    return host, wrap(host)


def outcome(function, *args, **kwargs):
    try:
        return plain(function(*args, **kwargs))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Rust's panics too.
        return type(error).__name__, str(error)


def plain(value):
    if hasattr(value, "encodings"):
        return type(value), value.n_sequences, [(key, plain(item)) for key, item in value.items()]
    if hasattr(value, "dtype"):
        return type(value), value.dtype, value.shape, plain(value.tolist())
    return [plain(item) for item in value] if isinstance(value, list) else value
