"""What must hold of an episode on every template that has calls."""

import copy
import json
import random
import re
from contextlib import aclosing

import pytest

from tests import internals
from tests.chat.helpers import TOOL, calls, result
from tests.chat.test_turn_ends import write_model
from tests.episodes.scripted import (
    Scripted,
    check_trains_once,
    goes_on,
    in_a_loop,
    says,
    scripted,
)
from tests.reply.round_trip import written
from tests.support import data, load, template_sweep
from tokenlane import InvalidInput, Renderer, Tokenizer

MARKER = re.compile(
    r"<[|｜][^<>\s{}'\"]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|seed:\w+|SPECIAL_\d+)>"
    r"|\[e~\[|\]~b\]"
)
SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "Look it up."}
# These list no tools, or write no calls, or no results.
WITHOUT_CALLS = {
    "HuggingFaceTB-SmolLM3-3B",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "google-gemma-2-2b-it",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}
# The scripted model numbers its calls, or opens its turn, otherwise than these templates do.
WRITTEN_OTHERWISE = (
    *("CohereForAI-c4ai-command-r7b", "Kimi-K2", "Reka", "google-gemma-4"),
    "mistralai-Mistral-Nemo",
)
TEMPLATES = template_sweep(lambda path: path.stem not in WITHOUT_CALLS)


class Player:
    """A model that writes as its template does, and a client that changes what does not matter."""

    def __init__(self, path, template, has_markers):
        source = template.read_text()
        markers = set(MARKER.findall(source)) if has_markers else ()
        self.files = write_model(path, source, markers)
        self.renderer = Renderer(Tokenizer.load(self.files))
        self.format = internals.chat_format(self.renderer)
        self.random = random.Random(template.stem)
        self.count = 0

    def word(self):
        self.count += 1
        return f"w{self.count}x"

    def reply(self, call_count, reasons):
        """The text of a reply, with the token that ends it."""
        turn = {"role": "assistant", "content": "" if call_count else f"It is {self.word()}."}
        if reasons:
            turn["reasoning"] = f"Think of {self.word()}."
        turn["tool_calls"] = [self._call() for _ in range(call_count)]
        if not self.format.traits.parallel_calls:
            del turn["tool_calls"][1:]
        _, text = written(self.renderer, [ASK], turn, [TOOL])
        whole = self.renderer.render([ASK, turn, *self.answers(turn)], tools=[TOOL]).text
        after = whole.rpartition(text[-12:])[2]
        ends = [self.format.turn_end, *self.format.reply_format.ends, "<|endoftext|>"]
        ends = [end for end in ends if end and self.renderer.tokenizer.token_id(end) is not None]
        return text + next((end for end in ends if after.startswith(end)), ends[0])

    def answers(self, message):
        """A result for each of its calls, or else a user's next words."""
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": f"Found {self.word()}."}
            for call in message.get("tool_calls", ())
        ]
        return results or [{"role": "user", "content": f"And {self.word()}?"}]

    def as_a_client_sends(self, messages):
        sent = copy.deepcopy(messages)
        new_ids = {}
        for message in sent:
            if self.random.random() < 0.5:
                message.pop("reasoning", None)
            for call in message.get("tool_calls", ()):
                new_ids[call["id"]] = call["id"] = f"call_{self.random.getrandbits(64):x}"
                function = call["function"]
                if function["arguments"].endswith("}"):
                    function["arguments"] = json.dumps(json.loads(function["arguments"]), indent=1)
            if message["role"] == "tool":
                message["tool_call_id"] = new_ids[message["tool_call_id"]]
        return sent

    def _call(self):
        function = {"name": "look_up", "arguments": json.dumps({"word": self.word()})}
        return {"id": f"abc{self.count:06}", "type": "function", "function": function}


async def check_growing_is_one_sequence(llm, player):
    Scripted.log.clear()
    episode = llm.episode(keep_history=True)
    messages = [SYSTEM, ASK]
    told = []
    for number, call_count in enumerate([1, 2, 0, 0, 1, 1, 0, 1, 0]):
        says(player.reply(call_count, reasons=number % 3 != 2))
        reply = await episode.chat(player.as_a_client_sends(messages), tools=[TOOL])
        assert bool(reply.message["tool_calls"]) == bool(call_count)
        assert all(reply.prompt.text.count(text) == 1 for text in told), reply.prompt.text
        new = player.answers(reply.message)
        if number in (3, 4):
            new.append({"role": "system", "content": f"Mind {player.word()}."})
        if number == 5:
            new.append({"role": "user", "content": f"Also {player.word()}."})
        if number == 7:  # The user breaks in, and the call gets no result.
            new = [{"role": "user", "content": f"Stop {player.word()}."}]
        told += [message["content"] for message in new]
        messages += [reply.message, *new]
    [sequence] = episode.sequences()
    check_trains_once([sequence], Scripted.log)
    # A bridge has nothing of the placeholders, and does not close a call twice.
    text = Scripted.tokenizer.decode(sequence["token_ids"])
    assert not re.search("q[0-9a-f]{16}q", text)
    for turn in sequence["turns"]:
        after = Scripted.tokenizer.decode(sequence["token_ids"][turn["end"] :][:12])
        assert not re.match(r"""["'})]|\n?</(param|arg|tool_call|function)""", after), text


async def check_default_prompts_are_the_plain_ones(llm, player, reasons, is_exact):
    Scripted.log.clear()
    episode = llm.episode()
    messages = [SYSTEM, ASK]
    for call_count in [1, 2, 0, 0, 1, 0]:
        plain = player.renderer.render(messages, tools=[TOOL])
        count = len(episode.sequences())
        says(player.reply(call_count, reasons))
        reply = await episode.chat(messages, tools=[TOOL])
        *earlier, last = Scripted.log
        if earlier and goes_on(last._replace(prompt=plain.ids), earlier[-1]):
            assert len(episode.sequences()) == count
        if reply.prompt.ids != plain.ids:
            assert not is_exact
            assert any(goes_on(last, each) for each in earlier)
        messages += [reply.message, *player.answers(reply.message)]
    sequences = episode.sequences()
    check_trains_once(sequences, Scripted.log)
    assert {each["fork"]["cause"] for each in sequences[1:]} <= {"template"}


async def check_no_id_is_lost_or_counted_twice(llm, player, keep_history, steps):
    Scripted.log.clear()
    choose = player.random
    episode = llm.episode(keep_history)
    histories = [[ASK]]
    for _ in range(steps):
        messages = copy.deepcopy(choose.choice(histories[-2:] * 2 + histories))
        action = choose.choice(["go on", "go on", "edit", "compact", "n", "leave", "cut"])
        if action == "edit":
            edited = choose.choice(messages)
            edited["content"] = (edited["content"] or "") + " Edited."
        if action == "compact":
            kept = [m for m in messages[3:] if m["role"] != "tool" and not m.get("tool_calls")]
            messages = [{"role": "user", "content": "In short."}, *kept]
        count = 2 if action == "n" else 1
        says(*[player.reply(choose.randrange(3), choose.random() < 0.5)] * count)
        sent = player.as_a_client_sends(messages)
        if action == "leave":
            async with aclosing(episode.stream(sent, tools=[TOOL])) as deltas:
                await anext(deltas)
            continue
        limit = choose.randrange(1, 30) if action == "cut" else None
        reply = await episode.chat(sent, tools=[TOOL], n=count, max_tokens=limit)
        assert action != "edit" or "Edited." in reply.prompt.text or edited.get("tool_calls")
        histories.append([*messages, reply.message, *player.answers(reply.message)])
    check_trains_once(episode.sequences(), Scripted.log)
    assert len(Scripted.log) >= steps


@pytest.mark.extended
@pytest.mark.parametrize("template", TEMPLATES)
@in_a_loop
async def test_each_sampled_id_is_kept(template, tmp_path):
    player = Player(tmp_path, template, has_markers=True)
    async with scripted(player.files) as llm:
        await check_growing_is_one_sequence(llm, player)
        is_exact = not template.stem.startswith(WRITTEN_OTHERWISE)
        for reasons in (True, False):
            await check_default_prompts_are_the_plain_ones(llm, player, reasons, is_exact)
        for keep_history in (True, False):
            await check_no_id_is_lost_or_counted_twice(llm, player, keep_history, steps=8)


@pytest.mark.slow
@pytest.mark.parametrize("has_markers", [True, False], ids=["markers", "bytes"])
@pytest.mark.parametrize("template", TEMPLATES)
@in_a_loop
async def test_each_sampled_id_is_kept_in_longer_episodes(template, has_markers, tmp_path):
    player = Player(tmp_path, template, has_markers)
    async with scripted(player.files) as llm:
        await check_growing_is_one_sequence(llm, player)
        for keep_history in (True, False):
            await check_no_id_is_lost_or_counted_twice(llm, player, keep_history, steps=40)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "mistralai-Mistral-Nemo-Instruct-2407"])
@in_a_loop
async def test_turns_that_end_in_plain_text_are_one_sequence_too(name, tmp_path):
    player = Player(tmp_path, data("templates", f"{name}.jinja"), has_markers=False)
    async with scripted(player.files) as llm:
        await check_growing_is_one_sequence(llm, player)


@pytest.mark.parametrize("template", template_sweep(lambda path: path.stem in WITHOUT_CALLS))
def test_the_templates_that_are_left_out_cannot_take_a_tool_and_its_call(template):
    renderer = Renderer(load("tiny"), chat_template=template.read_text())
    with pytest.raises(InvalidInput, match="lacks"):
        renderer.render([ASK, calls(), result()], tools=[TOOL])
