"""A real vLLM, whose model is named "m"."""

from tests.peers.isolated import ENVS, INNER_PORT, bridged, isolated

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


def generating_behind_rust(model, grpc_socket, *flags):
    """The same engine behind its Rust front end, which also offers gRPC on a Unix socket."""
    program = ENVS / "vllm-cpu-rs/vllm-rs"
    command = [program, "serve", model, "--served-model-name", "m", "--grpc-port", INNER_PORT]
    command += ["--python", ENVS / "vllm-cpu/bin/python", *flags]
    for_engine = ["--", "--enforce-eager", "--dtype", "float32"]
    return isolated(
        lambda path: bridged(grpc_socket, *command, "--uds", path, *for_engine),
        SETTINGS | {"VLLM_RUST_FRONTEND_PATH": str(program)},
    )


def _start(env, *arguments, **variables):
    command = [ENVS / env / "bin/vllm", *arguments, "--served-model-name", "m"]
    return isolated(lambda path: [*command, "--uds", path], SETTINGS | variables)
