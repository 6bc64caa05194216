"""A real vLLM, whose model is named "m"."""

from tests.peers.isolated import ENVS, isolated

SETTINGS = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}


def rendering(model, *flags, **variables):
    """`vllm launch render`, which needs no weights."""
    return _start("vllm", "launch", "render", model, *flags, **variables)


def generating(model, *flags):
    """`vllm serve` on the CPU. It takes minutes to start."""
    return _start("vllm-cpu", "serve", model, "--enforce-eager", "--dtype", "float32", *flags)


def _start(env, *arguments, **variables):
    command = [ENVS / env / "bin/vllm", *arguments, "--served-model-name", "m"]
    return isolated(lambda path: [*command, "--uds", path], SETTINGS | variables)
