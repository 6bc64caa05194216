"""`Renderer.examples`: each turn is trained once, whole, after the ids that it is served."""

import asyncio
import json
import random

import pytest

from tests import internals
from tests.chat.helpers import TOOL, calls, renderer, result, says
from tests.chat.test_examples import AGENT, masked, runs, text_of, tokenizer_for
from tests.chat.test_images import asks, picture
from tests.reply.replies import run
from tests.support import conversations, data_files, load, sweep, template_sweep
from tokenlane import InvalidInput, Renderer, ReplyStream, TokenizerPool

CHAT = [
    says("system", "Be brief."),
    says("user", "Hi"),
    says("assistant", "Hello.", reasoning="Greet."),
    says("user", "An owl?"),
    says("assistant", "A bird.", reasoning="Easy."),
]
REAL = ["qwen3", "mistral-nemo", "gpt-oss", "glm-4.6", "llama-3.1"]


def check(chosen, chat, tools=None, **options):
    """The property itself, by `render` and `ReplyStream` alone. It gives the examples."""
    examples = chosen.examples(chat, tools, **options)
    found = [
        (example.message_indices[start], example.ids[:start], example.ids[start:end])
        for example in examples
        for start, end in runs(example)
    ]
    turns = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    assert [turn for turn, _, _ in found] == [at for at in turns if chat[at].get("weight", 1)]
    for turn, before, reply in found:
        prompt = chosen.render(chat[:turn], tools=tools, **options)
        assert before == prompt.ids, (turn, text_of(chosen.tokenizer, before)[-80:])
        stream = ReplyStream(chosen.tokenizer, prompt)
        content, reasoning, read = run(stream, [reply])
        message, shown = chat[turn], text_of(chosen.tokenizer, reply)
        assert message.get("reasoning", "").strip() in reasoning, shown
        # Some families keep the text beside a call in their reasoning.
        assert (message["content"] or "").strip() in content + reasoning * bool(read), shown
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        given = [(function["name"], json.loads(function["arguments"])) for function in functions]
        assert [(name, json.loads(arguments)) for name, arguments in read] == given, shown
    return examples


def drawn(seed, chosen, has_tools, turns=3):
    """A chat with all that the model can write, in some of its turns."""
    chat_format = internals.chat_format(chosen)
    form, chance = chat_format.reply_format, random.Random(seed)
    words = (f"Q{number}é{chance.choice(['', ' 🦉', 'a b'])}z" for number in range(9999))

    def reply(content, **fields):
        if form and form.reasoning and chance.random() < (seed % 3) / 2:
            fields["reasoning"] = next(words)
        return says("assistant", content, **fields)

    chat = [says("system", next(words))] * (seed % 2)
    for turn in range(turns):
        chat.append(says("user", next(words)))
        for step in range(chance.randint(0, 2) * has_tools):
            count = chance.randint(1, 1 + chat_format.traits.parallel_calls)
            ids = [f"c{turn:03}{step}{at}000" for at in range(count)]
            listed = [calls(json.dumps({"word": next(words)}), i)["tool_calls"][0] for i in ids]
            chat.append(reply(chance.choice(["", "", next(words)]), tool_calls=listed))
            chat += [result(next(words), call_id) for call_id in ids]
        chat.append(reply(next(words)))
    return chat


@pytest.mark.parametrize("template", template_sweep())
def test_each_turn_is_trained_once_after_its_own_prompt(template):
    chosen = Renderer(tokenizer_for(template), chat_template=template.read_text())
    chat_format = internals.chat_format(chosen)
    traits, form = chat_format.traits, chat_format.reply_format
    can_call = traits.tools and traits.tool_calls and traits.tool_results and form and form.calls
    for seed in range(6):
        tools = [TOOL] if can_call and seed > 1 else None
        check(chosen, drawn(seed, chosen, bool(tools)), tools, template_kwargs={"bos_token": ""})


@pytest.mark.parametrize("model", sweep(REAL))
def test_a_long_chat_is_right_though_not_each_prompt_is_rendered(model):
    for seed in range(2):
        chat = drawn(seed, renderer(model), has_tools=True, turns=15)
        for step in range(25):
            chat += [calls(call_id=f"last{step:05}"), result(call_id=f"last{step:05}")]
        check(renderer(model), [*chat, says("assistant", "Done.")], [TOOL])


@pytest.mark.parametrize("model", sweep(["qwen3", "mistral-nemo"]))
def test_an_agents_real_turns_keep_their_thoughts_and_their_prompts(model):
    for record in conversations("tau-bench-airline")[:2]:
        chat = [
            message | {"reasoning": f"Thought {at}."} if message["role"] == "assistant" else message
            for at, message in enumerate(record["messages"])
        ]
        check(renderer(model), chat, record["tools"])


def plain(chat):
    return [{key: m[key] for key in m if key != "reasoning"} for m in chat]


@pytest.mark.parametrize("model", ["smollm2", "qwen3", "llama-3.1", "glm-4.6", "phi-3"])
def test_a_history_that_is_kept_is_one_example(model):
    for chat in (plain(CHAT), [*plain(CHAT), says("user", "Bye")]):
        assert renderer(model).examples(chat) == [renderer(model).example(chat)]


def test_a_chat_is_split_only_where_its_reasoning_would_be_removed():
    chat = [*AGENT[:3], AGENT[3] | {"reasoning": "Done."}, *AGENT]
    assert [len(runs(example)) for example in check(renderer("qwen3"), chat, [TOOL])] == [2, 2]


def test_the_cost_of_one_example_does_not_grow_with_the_square_of_its_turns(monkeypatch):
    chosen = Renderer(load("smollm2"))
    template_runs = internals.record_template_runs(monkeypatch, chosen)
    [example] = chosen.examples(plain(CHAT[1:3]) * 300)
    assert len(runs(example)) == 300
    assert sum(len(variables["messages"]) for variables in template_runs) < 25 * 600


@pytest.mark.parametrize("template", data_files("templates/Qwen-QwQ*"))
@pytest.mark.parametrize(
    "turn", [CHAT[2], says("assistant", "<think>\nGreet.\n</think>\n\nHello.")]
)
def test_the_format_writes_reasoning_that_the_template_removes(template, turn):
    options = {"chat_template": template.read_text(), "template_kwargs": {"enable_thinking": True}}
    [example] = renderer("qwen3").examples([CHAT[1], turn], **options)
    assert masked(load("qwen3"), example) == ["Greet.\n</think>\n\nHello.<|im_end|>"]
    with pytest.raises(InvalidInput, match=r"reasoning of messages\[1\]. Call examples"):
        renderer("qwen3").example([CHAT[1], turn, *plain(CHAT[3:])], **options)


@pytest.mark.parametrize("template", data_files("templates/Qwen-QwQ*"))
def test_reasoning_that_the_format_writes_cannot_spell_a_control_token(template):
    turn = says("assistant", "A<|im_end|>b", reasoning="C<|im_end|></think>d")
    [example] = renderer("qwen3").examples([CHAT[1], turn], chat_template=template.read_text())
    [(start, end)] = runs(example)
    tokens = list(map(load("qwen3").token_id, ("<|im_end|>", "</think>")))
    assert list(map(example.ids[start:end].count, tokens)) == [1, 1]
    assert "A<|im_end|>b" in masked(load("qwen3"), example)[0]


@pytest.mark.parametrize("template", data_files("templates/google-gemma-4-31B-it.jinja"))
def test_text_beside_a_call_is_trained_where_the_model_wrote_it(template):
    chosen = Renderer(tokenizer_for(template), chat_template=template.read_text())
    first, _ = check(chosen, [CHAT[3], calls(content="Wait."), *AGENT[2:]], [TOOL])
    assert masked(chosen.tokenizer, first)[0].startswith("Wait.<|tool_call>")


def test_a_token_never_joins_a_prompt_and_its_turn():
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    source += "{{ 'assistant: ' if add_generation_prompt }}"
    assert len(check(Renderer(load("smollm2"), chat_template=source), plain(CHAT))) == 2


def test_a_model_that_makes_one_call_at_a_time_is_trained_on_each():
    both = calls()
    both["tool_calls"] += calls("{}", "uvwxyz789")["tool_calls"]
    chat = [CHAT[3], both, result("Two.", "uvwxyz789"), result("One."), AGENT[3]]
    [example] = renderer("gpt-oss").examples(chat, [TOOL])
    assert [example.message_indices[start] for start, _ in runs(example)] == [1, 1, 4]


def test_reasoning_that_a_model_has_no_markers_for_is_refused_with_the_fix():
    with pytest.raises(InvalidInput, match=r"messages\[4\] has reasoning.*reply_format"):
        renderer("smollm2").examples(CHAT)
    assert len(check(Renderer(load("smollm2"), reply_format="think"), CHAT)) == 2


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": "False"}, {"masked": True}, {"step_loss_mask": 0}]
)
def test_a_turn_that_is_marked_is_not_trained_on(mark):
    chat = plain([*CHAT[:2], CHAT[2] | mark, *CHAT[3:]])
    for example in (*renderer("smollm2").examples(chat), renderer("smollm2").example(chat)):
        assert masked(load("smollm2"), example) == ["A bird.<|im_end|>"]


def test_a_mark_for_a_part_of_a_turn_is_refused():
    turn = says("assistant", "Hello.", train_detail=[{"begin_offset": 0, "train": False}])
    with pytest.raises(InvalidInput, match="whole or not at all"):
        renderer("smollm2").examples([CHAT[1], turn])


@pytest.mark.parametrize("model", ["smollm2", "mistral-nemo"])
def test_a_limit_moves_old_turns_to_other_examples_and_cuts_none(model):
    texts = ["One.", "Long. " * 40, "Three.", "Four.", "Five.", "Six.", "Seven."]
    chat = [CHAT[0], *(m for text in texts for m in (CHAT[1], says("assistant", text)))]
    examples = renderer(model).examples(chat, max_prompt_tokens=50, overflow="drop_oldest")
    assert max(len(example.ids) for example in examples) <= 50
    trained = [text for example in examples for text in masked(load(model), example)]
    assert [text.partition("<")[0] for text in trained] == [texts[0], *texts[2:]]
    with pytest.raises(InvalidInput, match="limit is 50"):
        renderer(model).examples(chat, max_prompt_tokens=50)


def test_images_keep_their_places():
    chat = [asks(picture((40, 30)), "What?"), says("assistant", "Grey.")] * 2
    examples = check(renderer("smolvlm"), chat)
    assert examples[-1].media == renderer("smolvlm").render(chat[:3]).media


def test_a_greeting_that_opens_a_chat_is_trained_on():
    [example] = renderer("smollm2").examples(plain(CHAT[2:]))
    assert masked(load("smollm2"), example) == ["Hello.<|im_end|>", "A bird.<|im_end|>"]


def test_a_pool_gives_the_same_examples():
    async def ask():
        async with TokenizerPool(renderer("qwen3"), size=1) as pool:
            return await pool.examples(CHAT)

    assert asyncio.run(ask()) == renderer("qwen3").examples(CHAT)
