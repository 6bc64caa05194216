"""An engine in the test's own process, which says what it is told to and remembers it."""

import asyncio
import functools
from collections import Counter, deque
from typing import ClassVar, NamedTuple

from tokenlane import ChatModel, Step

ENGINE = f"{__name__}:Scripted"


class Sampled(NamedTuple):
    prompt: list[int]
    ids: list[int]


def logprob(place, token_id):
    """It differs from place to place, so a logprob that is off by one shows."""
    return -(place % 97) / 16 - token_id / 2**20


class Scripted:
    # What the next replies say, each as a text or as ids. A text is encoded as it is.
    replies: ClassVar = deque()
    # Each reply so far, as far as its ids were taken, and its `Sampling`.
    log: ClassVar = []
    samplings: ClassVar = []
    running = 0

    async def start(self, tokenizer):
        Scripted.tokenizer = tokenizer
        for each in (self.replies, self.log, self.samplings):
            each.clear()

    async def generate(self, prompt, sampling):
        ids = self.replies.popleft()
        if isinstance(ids, str):
            ids = self.tokenizer.encode(ids, add_special_tokens=False)
        taken = []
        self.log.append(Sampled(list(prompt.ids), taken))
        self.samplings.append(sampling)
        Scripted.running += 1
        try:
            for token_id in ids:
                if isinstance(token_id, Exception):
                    raise token_id
                if isinstance(token_id, float):
                    await asyncio.sleep(token_id)
                    continue
                scores = [[(token_id, logprob(len(prompt.ids) + len(taken), token_id))]]
                taken.append(token_id)
                yield Step([token_id], () if sampling.logprobs is None else scores)
            yield Step([], (), "length")
        finally:
            Scripted.running -= 1

    async def close(self):
        pass


def says(*replies):
    Scripted.replies.extend(replies)


def scripted(model, **flags):
    return ChatModel(model, engine=ENGINE, **{"tokenizer_pool_size": 0, **flags})


def in_a_loop(test):
    """Lets a test be a coroutine function."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def check_trains_once(sequences, log):
    """Each reply of the log is trained on once, after its own prompt, and nothing else is."""
    found = Counter()
    for number, sequence in enumerate(sequences):
        ids = sequence["token_ids"]
        mask = [0] * len(ids)
        logprobs = [None] * len(ids)
        for turn in sequence["turns"]:
            start, end = turn["start"], turn["end"]
            found[tuple(ids[:start]), tuple(ids[start:end])] += 1
            mask[start:end] = [1] * (end - start)
            logprobs[start:end] = [logprob(place, ids[place]) for place in range(start, end)]
        assert (sequence["mask"], sequence["logprobs"]) == (mask, logprobs)
        assert sequence["turns"][-1]["end"] == len(ids)
        fork = sequence["fork"]
        assert (fork is None) == (number == 0)
        if fork:
            assert fork["sequence"] < number
            other = sequences[fork["sequence"]]["token_ids"]
            assert ids[: fork["position"]] == other[: fork["position"]]
    assert found == Counter((tuple(each.prompt), tuple(each.ids)) for each in log if each.ids)


def goes_on(later, earlier):
    """Whether a prompt begins with an earlier one and its sampled ids."""
    whole = earlier.prompt + earlier.ids
    return later.prompt[: len(whole)] == whole
