"""Episodes on SmolLM2's real weights: in llama.cpp, and in the example that trains it."""

import asyncio
import runpy

import pytest

from tests.engines.llama import llama_server, write_gguf
from tests.engines.serving import free_port
from tests.episodes.scripted import in_a_loop
from tests.serving import ROOT
from tests.support import HUB
from tokenlane import ChatModel

pytestmark = pytest.mark.full
QUESTIONS = ["Make up three odd words.", "Three more, in French.", "Now some code."]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "smollm2.gguf"
    write_gguf(path)
    port = free_port()
    with llama_server(path, port, "--parallel", 1):
        yield {"engine": "llama.cpp", "engine_url": f"http://127.0.0.1:{port}"}
    path.unlink()


async def converse(chat, seed, **fields):
    """For each turn but the first, how many ids of the turn before were missing from the cache."""
    messages = []
    missed = []
    earlier = None
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        reply = await chat(messages, temperature=1, top_p=1, seed=seed, max_tokens=8, **fields)
        messages.append(reply.message)
        if earlier:
            # The engine has not run the last id that it sampled.
            missed.append(len(earlier.prompt.ids) + len(earlier.ids) - 1 - reply.cached_tokens)
        earlier = reply
    return missed


@in_a_loop
async def test_llama_cpps_cache_covers_all_of_the_earlier_turn(llama):
    async with ChatModel(HUB["smollm2"], **llama) as llm:
        # With only single letters to choose from, it spells words in ids that no encoder gives.
        letters = {str(token_id): 14 for token_id in range(81, 107)}
        assert max(await converse(llm.chat, 0, logit_bias=letters)) > 0
        for seed, fields in enumerate([{"logit_bias": letters}, {}]):
            episode = llm.episode()
            assert max(await converse(episode.chat, seed, **fields)) <= 0
            [sequence] = episode.sequences()
            assert len(sequence["turns"]) == len(QUESTIONS)
            assert [logprob is not None for logprob in sequence["logprobs"]] == sequence["mask"]

        # It sends no event for an id that ends inside a character.
        episode = llm.episode()
        owl = {"structured_outputs": {"choice": ["🦉🦉"]}}
        stream = episode.stream([{"role": "user", "content": "An owl?"}], **owl)
        assert "".join([delta["content"] async for delta in stream]) == "🦉🦉"
        [sequence] = episode.sequences()
        assert [logprob is not None for logprob in sequence["logprobs"]] == sequence["mask"]


@pytest.fixture
def one_thread():
    """On a busy machine, torch's threads spend most of their time waiting for each other."""
    import torch

    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


def test_the_trainers_logprobs_are_the_recorded_ones_and_a_step_follows_the_reward(one_thread):
    import torch
    from transformers import AutoModelForCausalLM

    example = runpy.run_path(str(ROOT / "examples/policy_gradient.py"))
    episodes = asyncio.run(example["collect"](2))
    model = AutoModelForCausalLM.from_pretrained(example["MODEL"], dtype=torch.float32)

    def gains():
        with torch.no_grad():
            pairs = [example["logprobs_of"](model, sequence) for [sequence], _ in episodes]
        return [now - recorded for now, recorded in pairs]

    assert all(len(gain) > 2 and gain.abs().max() < 1e-3 for gain in gains())
    example["step"](model, episodes)
    first, second = (gain.sum() for gain in gains())
    assert (first - second) * (episodes[0][1] - episodes[1][1]) > 0
