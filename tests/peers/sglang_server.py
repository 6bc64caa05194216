"""A real SGLang on the CPU, with torch's own operations. Its model is named "m"."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.peers.isolated import ENVS, INNER_PORT, bridged, isolated

_ON_A_CPU = (
    *("--device", "cpu", "--dtype", "float32", "--disable-overlap-schedule"),
    *("--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
    # Left to itself, it takes most of the machine's memory for its cache.
    *("--max-total-tokens", 8192, "--max-running-requests", 16),
)


@contextmanager
def sglang(model, *flags, **variables):
    command = [ENVS / "sglang/bin/sglang", "serve", "--model-path", model, *_ON_A_CPU, *flags]
    command += ["--served-model-name", "m", "--port", INNER_PORT]
    with tempfile.TemporaryDirectory() as modules:
        # Without its own kernels, SGLang imports this one of vLLM's. On a CPU it never calls it.
        Path(modules, "vllm").mkdir()
        Path(modules, "vllm/_custom_ops.py").write_text("rotary_embedding = None")
        settings = {"PYTHONPATH": modules, "SGLANG_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        with isolated(lambda path: bridged(path, *command), settings | variables) as server:
            yield server
