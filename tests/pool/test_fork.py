import os
import subprocess
import sys

import pytest

from tests.support import BACKENDS, ON_TOKENIZERS_1, folder

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

LATE_IMPORT = """
import faulthandler, os, sys, tokenizers
texts = ["Hello world"] * 64
tokenizers.Tokenizer.from_file(sys.argv[1] + "/tokenizer.json").encode_batch(texts)
if os.fork() == 0:
    faulthandler.dump_traceback_later(60, exit=True)
    from tokenlane import Tokenizer
    tok = Tokenizer.load(sys.argv[1], backend="tokenizers")
    os._exit(tok.encode_batch(texts) != [[15496, 995]] * 64)
sys.exit(os.wait()[1] != 0)
"""


def succeeds(pytestconfig, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TOKENIZERS_PARALLELISM": "true"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_child_forked_while_threads_load_and_encode_gives_the_right_ids(backend, pytestconfig):
    succeeds(pytestconfig, "-m", "tests.pool.forking", folder("smollm2"), backend, "4")


@pytest.mark.skipif(ON_TOKENIZERS_1 or sys.platform != "linux", reason="tokenizers 0.2x on Linux")
def test_a_fork_that_came_before_the_import_is_noticed(pytestconfig):
    succeeds(pytestconfig, "-c", LATE_IMPORT, folder("gpt2"))
