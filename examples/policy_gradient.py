"""One step of policy gradient on SmolLM2, from episodes.

Each episode asks for a word, and then for another. Short replies earn more.
Run it with: python examples/policy_gradient.py
"""

import asyncio

import torch
from transformers import AutoModelForCausalLM

from tokenlane import ChatModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a colour.", "And another?"]
# With these, the engine samples from the very distribution that its logprobs describe.
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "max_tokens": 12}


async def play(llm, seed):
    """One episode's sequences, and its reward."""
    episode = llm.episode()
    messages = []
    length = 0
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        reply = await episode.chat(messages, seed=seed, **SAMPLING)
        messages.append(reply.message)
        length += len(reply.message["content"])
    return episode.sequences(), -length / 100


async def collect(count):
    async with ChatModel(MODEL, engine="local") as llm:
        return [await play(llm, seed) for seed in range(count)]


def logprobs_of(model, sequence):
    """For each id that the sequence trains on: the model's logprob, and the recorded one."""
    ids = torch.tensor(sequence["token_ids"])
    places = torch.tensor(sequence["mask"]).nonzero()[:, 0]
    # The logits at one place predict the id at the next.
    logits = model(ids[None]).logits[0, places - 1]
    now = logits.log_softmax(-1).gather(1, ids[places, None])[:, 0]
    return now, torch.tensor([sequence["logprobs"][place] for place in places])


def step(model, episodes):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    baseline = sum(reward for _, reward in episodes) / len(episodes)
    for sequences, reward in episodes:
        for sequence in sequences:
            now, recorded = logprobs_of(model, sequence)
            # The ratio is 1 until the weights have moved on from those that sampled.
            loss = -(reward - baseline) * (now - recorded).exp().sum() / len(episodes)
            loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def main():
    episodes = asyncio.run(collect(4))
    step(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), episodes)
    count = sum(sum(each["mask"]) for sequences, _ in episodes for each in sequences)
    print(f"Took one step on {count} sampled ids of {len(episodes)} episodes.")


if __name__ == "__main__":
    main()
