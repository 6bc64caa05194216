"""`--engine vllm`, in front of vLLM's Rust front end.

Only an older engine generates on a CPU. The newest front end reaches that engine's own over gRPC.
Grammars are lost between those two releases, so only the older front end is tried with them.
"""

import httpx
import pytest

from tests.engines.proofs import GREEDY, Proofs
from tests.engines.serving import QUESTION, free_port
from tests.peers.isolated import ENVS, relay, with_weights
from tests.peers.test_vllm_engine import in_front
from tests.peers.vllm_server import generating_behind_rust
from tests.proxies import running
from tests.support import HUB

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]
CONTEXT = ("--max-model-len", "2048")


@pytest.fixture(scope="module")
def grpc_socket(tmp_path_factory):
    return str(tmp_path_factory.mktemp("rust") / "grpc")


@pytest.fixture(scope="module")
def vllm(grpc_socket):
    with generating_behind_rust(with_weights(HUB["smollm2"]), grpc_socket, *CONTEXT) as server:
        yield server


@pytest.fixture(scope="module")
def own_reply(vllm):
    reply = vllm.post("/v1/chat/completions", json={"messages": QUESTION, **GREEDY})
    return reply.json()["choices"][0]["message"]["content"]


class TestTheEnginesOwn(Proofs):
    @pytest.fixture(scope="class")
    @staticmethod
    def front(vllm):
        with in_front(HUB["smollm2"], vllm) as front:
            yield front

    # It compiles all grammars with llguidance, which cannot read xgrammar's structural tags.
    test_a_forced_call_is_in_the_formats_own_words = None
    test_a_strict_tool_binds_only_a_reply_that_opens_a_call = None


class TestTheNewest(Proofs):
    @pytest.fixture(scope="class")
    @staticmethod
    def front(vllm, grpc_socket):
        port = free_port()
        flags = ["--served-model-name", "m", "--port", str(port), *CONTEXT]
        command = [ENVS / "vllm-rs/vllm-rs", "serve", with_weights(HUB["smollm2"]), *flags]
        with (
            relay(grpc_socket) as grpc_url,
            running(port, *command, "--remote-generation-url", grpc_url) as newest,
            httpx.Client(base_url=newest.url) as client,
            in_front(HUB["smollm2"], client) as front,
        ):
            yield front

    test_cjk_and_emoji_stream_whole = None
    test_output_under_a_schema_validates = None
    test_a_forced_call_fits_its_tool = None
    test_a_forced_call_is_in_the_formats_own_words = None
    test_a_strict_tool_binds_only_a_reply_that_opens_a_call = None
