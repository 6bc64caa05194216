"""Running `tokenlane encode --input` and `count --input` in this process, on SmolLM2."""

import contextlib
import io
import json
from unittest import mock

from tests.support import load
from tokenlane import Tokenizer
from tokenlane.cli import app

TWO_WORKERS = ("--tokenizer-pool-size", "2")
WARNING = "tokenlane: warning: "


def run_job(inputs, *flags, command="encode", warnings=None, model="smollm2"):
    """Gives what the command prints. An error is raised, and the model is loaded only once."""
    line = [command, model, "--tokenizer-pool-size", "0", *flags]
    for path in inputs:
        line += ["--input", path]
    with (
        mock.patch.object(Tokenizer, "load", return_value=load(model)),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        app(list(map(str, line)), standalone_mode=False)
    if warnings is not None:
        lines = err.getvalue().splitlines()
        warnings += [line.removeprefix(WARNING) for line in lines if line.startswith(WARNING)]
    return out.getvalue()


def encode(path, content, *flags, **options):
    """Writes the content, unless it is None, and gives the rows that the file becomes."""
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    target = path.with_name("out")
    run_job([path], "--output", target, *flags, **options)
    return read_lines(target.read_bytes())


def read_lines(data):
    return [json.loads(line) for line in data.splitlines()]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def row(ids, **more):
    return {**more, "count": len(ids), "tokens": ids}
