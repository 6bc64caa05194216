"""Running the `tokenlane` command, in this process or in one of its own."""

import contextlib
import io
import subprocess
import sys
from unittest import mock

import pytest

from tests.support import folder
from tokenlane.cli import main


def call(*arguments, stdin=b""):
    """In this process, which is quicker. The result is like that of `subprocess.run`."""
    line = ["tokenlane", *map(str, arguments)]
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.multiple(sys, argv=line, stdin=io.TextIOWrapper(io.BytesIO(stdin))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    code = ending.value.code or 0
    return subprocess.CompletedProcess(line, code, out.buffer.getvalue(), err.buffer.getvalue())


def run(command, model, *arguments, stdin=b"", **options):
    """In a process of its own, for what needs real pipes, a terminal or another environment."""
    line = [sys.executable, "-m", "tokenlane", command, folder(model), *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(line, input=stdin, timeout=120, **options)
