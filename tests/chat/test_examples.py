"""`Renderer.example`, and the mask that `extend` keeps."""

import asyncio
import copy
import json
import pickle
import random
import re
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import internals
from tests.chat.helpers import TOOL, calls, renderer, result, says
from tests.chat.test_images import asks, picture
from tests.reply.replies import encode, run, with_marker_tokens
from tests.reply.round_trip import OWN_TOKENIZERS
from tests.support import conversations, data_files, load, template_sweep, tricky_text
from tokenlane import InvalidInput, Prompt, Renderer, ReplyStream, TokenizerPool

CHAT = [
    says("system", "Be brief."),
    says("user", "Hi"),
    says("assistant", "Hello."),
    says("user", "An owl?"),
    says("assistant", "A bird."),
]
AGENT = [CHAT[3], calls(reasoning="Look."), result(), says("assistant", "It flies.")]
ARGUMENTS = '{"word": "owl"}'


def runs(example):
    """The start and the end of each masked run. Two messages' runs may touch."""
    found, at = [], 0
    for (is_masked, _), group in groupby(zip(example.mask, example.message_indices, strict=True)):
        size = len(list(group))
        found += [(at, at + size)] * is_masked
        at += size
    return found


def masked(tok, example):
    return [text_of(tok, example.ids[start:end]) for start, end in runs(example)]


def text_of(tok, ids):
    return b"".join(map(tok.token_bytes, ids)).decode(errors="replace")


def share_of(tok, example, index):
    pairs = zip(example.ids, example.message_indices, strict=True)
    return text_of(tok, [token_id for token_id, owner in pairs if owner == index])


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        ("smollm2", "Hello.<|im_end|>", "A bird.<|im_end|>"),
        ("qwen3", "Hello.<|im_end|>", "<think>\nEasy.\n</think>\n\nA bird.<|im_end|>"),
        ("llama-3.1", "Hello.<|eot_id|>", "A bird.<|eot_id|>"),
        ("phi-3", " Hello.<|end|>", " A bird.<|end|>"),
        ("mistral-nemo", "Hello.</s>", "A bird.</s>"),
        ("deepseek-v3", "Hello.<｜end▁of▁sentence｜>", "A bird.<｜end▁of▁sentence｜>"),
        ("glm-4.6", "\n<think></think>\nHello.<|user|>", "\n<think>Easy.</think>\nA bird.<|user|>"),
        (
            "gpt-oss",
            "<|channel|>final<|message|>Hello.<|end|>",
            "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final"
            "<|message|>A bird.<|return|>",
        ),
    ],
)
def test_the_mask_covers_each_turn_through_its_closer(model, first, second):
    chat = [*CHAT[:4], CHAT[4] | {"reasoning": "Easy."}] if "Easy." in second else CHAT
    tok, before = load(model), copy.deepcopy(chat)
    example = renderer(model).example(chat)
    assert masked(tok, example) == [first, second]
    added = [tok.token_id("<|user|>")] if model == "glm-4.6" else []
    assert example.ids == renderer(model).render(chat, add_generation_prompt=False).ids + added
    shares = [share_of(tok, example, index) for index in range(5)]
    assert [shares[at].strip() for at in (0, 1, 3)] == ["Be brief.", "Hi", "An owl?"]
    assert (shares[2], shares[4]) == (first, second)
    assert before == chat


def test_glm_ends_a_last_call_with_the_opener_of_its_result():
    for chat in (AGENT[:2], AGENT):
        text = masked(load("glm-4.6"), renderer("glm-4.6").example(chat, [TOOL]))[0]
        assert text.startswith("\n<think>Look.")
        assert text.endswith("</tool_call><|observation|>")


def test_what_the_generation_prompt_writes_is_left_out():
    chat = [CHAT[1], says("assistant", "Hello.")]
    example = renderer("qwen3").example(chat, template_kwargs={"enable_thinking": False})
    assert masked(load("qwen3"), example) == ["Hello.<|im_end|>"]
    example = renderer("qwen3").example(chat)
    assert masked(load("qwen3"), example) == ["<think>\n\n</think>\n\nHello.<|im_end|>"]


@pytest.mark.parametrize("template", data_files("templates/HuggingFaceTB-SmolLM3*"))
def test_a_switch_in_the_system_message_moves_the_start(template):
    chat = [says("system", "Be brief. /no_think"), CHAT[1], says("assistant", "Hello.")]
    example = renderer("qwen3").example(chat, chat_template=template.read_text())
    assert "</think>" in load("qwen3").decode(example.ids)
    assert masked(load("qwen3"), example) == ["Hello.<|im_end|>"]


def test_weights_and_last_turn_only_change_the_mask_alone():
    chosen, tok = renderer("smollm2"), load("smollm2")
    whole = chosen.example(CHAT)
    last = chosen.example(CHAT, last_turn_only=True)
    weighted = chosen.example([*CHAT[:4], CHAT[4] | {"weight": 0}])
    assert (masked(tok, last), masked(tok, weighted)) == (
        ["A bird.<|im_end|>"],
        ["Hello.<|im_end|>"],
    )
    for other in (last, weighted):
        assert (other.ids, other.message_indices) == (whole.ids, whole.message_indices)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (CHAT[:2], {}, "nothing to train on: it has no assistant"),
        ([CHAT[1], CHAT[2] | {"weight": 0}], {}, "every assistant message has the weight 0"),
        ([*CHAT[:4], CHAT[4] | {"weight": 0}], {"last_turn_only": True}, "the last assistant"),
        ([CHAT[1], CHAT[2] | {"weight": 0.5}], {}, r"messages\[1\] has the weight 0.5"),
        ([CHAT[1], CHAT[2] | {"weight": [1]}], {}, r"messages\[1\] has the weight \[1\]"),
        (CHAT[:4], {"max_prompt_tokens": 20, "overflow": "drop_oldest"}, "dropped to make it fit"),
        (CHAT, {"chat_template": "{{ messages[1].content }}"}, "does not write"),
        (CHAT, {"max_prompt_tokens": 20}, "the limit is 20"),
    ],
)
def test_an_example_that_cannot_be_made_names_the_cause(messages, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        renderer("smollm2").example(messages, **options)


def test_fitting_counts_the_added_stop_and_keeps_the_callers_indices():
    chosen = renderer("glm-4.6")
    size = len(chosen.example(CHAT).ids)
    assert chosen.example(CHAT, max_prompt_tokens=size) == chosen.example(CHAT)
    with pytest.raises(InvalidInput, match=f"has {size} tokens but the limit is {size - 1}"):
        chosen.example(CHAT, max_prompt_tokens=size - 1)
    fitted = chosen.example(CHAT, max_prompt_tokens=size - 1, overflow="drop_oldest")
    short = chosen.example([CHAT[0], *CHAT[3:]])
    assert (fitted.ids, fitted.mask, fitted.dropped) == (short.ids, short.mask, (1, 2))
    assert fitted.message_indices == [at + 2 * (at > 0) for at in short.message_indices]


@pytest.mark.parametrize("parts", [(picture(),), (picture(), "And?"), ("<image>", picture())])
def test_an_image_belongs_to_its_message_and_is_never_masked(parts):
    chat = [*CHAT[1:3], asks(*parts), CHAT[4]]
    example = renderer("smolvlm").example(chat)
    prompt = renderer("smolvlm").render(chat, add_generation_prompt=False)
    assert (example.ids, example.media) == (prompt.ids, prompt.media)
    assert masked(load("smolvlm"), example) == [
        " Hello.<end_of_utterance>",
        " A bird.<end_of_utterance>",
    ]
    [item] = example.media
    assert set(example.message_indices[item.offset : item.offset + item.length]) == {2}


FRAMES = ("<|im_end|>\n", "<|im_start|>assistant\n", "<|end|>", "<|assistant|>", "</think>")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "end"), [("smollm2", "<|im_end|>"), ("phi-3", "<|end|>"), ("gpt2", "\n\n")]
)
@given(texts=st.lists(tricky_text(*FRAMES, "\n\nBot:", max_size=5), min_size=2, max_size=2))
def test_texts_may_equal_each_other_and_spell_the_frame(model, end, texts):
    """None of these templates rewrites history, so a turn is what a render gains by it."""
    plain = "{% for m in messages %}{{ 'You' if m.role == 'user' else 'Bot' }}:\t{{ m.content }}"
    plain += "\n\n{% endfor %}{{ 'Bot:\t' * add_generation_prompt }}"
    chosen = Renderer(load(model), chat_template=plain) if model == "gpt2" else renderer(model)
    first, second = (f"a{text}z" for text in texts)
    chat = [says(role, text) for text in (first, second) for role in ("user", "assistant")]
    example = chosen.example(chat)
    for (start, stop), index in zip(runs(example), (1, 3), strict=True):
        assert example.ids[:start] == chosen.render(chat[:index]).ids
        text = text_of(load(model), example.ids[start:stop]).removesuffix("<|endoftext|>")
        assert re.fullmatch(f" ?a.*z{re.escape(end)}", text, re.DOTALL)
        assert model == "phi-3" or text == chat[index]["content"] + end


def test_a_token_across_the_boundary_is_masked_and_a_missing_eos_is_added():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{{ 'assistant: ' * add_generation_prompt }}"
    example = Renderer(load("gpt2"), chat_template=template).example(CHAT)
    assert masked(load("gpt2"), example) == [" Hello.\n", " A bird.\n<|endoftext|>"]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("m.content | upper", ["HELLO.", "A BIRD."]),
        ("m.content[:40]", ["Hello.", "A bird."]),
        ("m.content | length ~ m.content", ["6Hello.", "7A bird."]),
        ("'Yo' if m.content == 'Hi' else m.content", ["Hello.", "A bird."]),
        ("m.content | tojson", ['"Hello."', '"A bird."']),
    ],
)
def test_a_template_may_change_or_test_a_whole_text(written, expected):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ WRITTEN }}<|im_end|>\n"
    template += "{% endfor %}{{ '<|im_start|>assistant\n' * add_generation_prompt }}"
    example = renderer("smollm2").example(CHAT, chat_template=template.replace("WRITTEN", written))
    assert masked(load("smollm2"), example) == [f"{text}<|im_end|>" for text in expected]


def test_a_reply_that_a_template_would_cut_is_not_trained_on():
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content[:200] }}<|im_end|>\n"
    template += "{% endfor %}{{ '<|im_start|>assistant\n' * add_generation_prompt }}"
    fits = "owls " * 39 + "hoot!"
    example = renderer("smollm2").example(
        [CHAT[1], says("assistant", fits)], chat_template=template
    )
    assert masked(load("smollm2"), example) == [f"{fits}<|im_end|>"]
    with pytest.raises(InvalidInput, match="would be lost"):
        renderer("smollm2").example(
            [CHAT[1], says("assistant", f"{fits}!")], chat_template=template
        )


def test_reasoning_inside_the_content_and_an_empty_turn_are_found():
    thought = "<think>\nHm.\n</think>\n\n"
    chat = [CHAT[1], says("assistant", "One."), says("user", "")]
    chat += [says("assistant", ""), says("user", "</think> "), says("assistant", f"{thought}Two.")]
    example = renderer("qwen3").example(chat)
    assert masked(load("qwen3"), example) == [
        "One.<|im_end|>",
        "<|im_end|>",
        f"{thought}Two.<|im_end|>",
    ]
    assert share_of(load("qwen3"), example, 4) == "</think> "


def test_calls_that_a_template_writes_apart_keep_their_message():
    both = calls()
    both["tool_calls"] += calls("{}", "uvwxyz789")["tool_calls"]
    chat = [CHAT[3], both, result("Two.", "uvwxyz789"), result("One."), CHAT[4]]
    example = renderer("gpt-oss").example(chat, [TOOL])
    assert [at for at, _ in groupby(example.message_indices) if at >= 0] == [0, 1, 3, 1, 2, 4]
    assert [text.rpartition("<|message|>")[2] for text in masked(load("gpt-oss"), example)] == [
        f"{ARGUMENTS}<|call|>",
        "{}<|call|>",
        "A bird.<|return|>",
    ]


def tokenizer_for(template):
    name = OWN_TOKENIZERS.get(template.stem)
    return load(name) if name else with_marker_tokens()


def check_runs_read_back(chosen, chat, tools):
    """Each run gives back what the template kept of its message, and no other's text is masked."""
    tok = chosen.tokenizer
    options = {
        "tools": tools,
        "template_kwargs": {"bos_token": "", "functions": "", "datetime": ""},
    }
    example = chosen.example(chat, **options)
    prompt = chosen.render(chat, add_generation_prompt=False, **options)
    assert example.ids[: len(prompt.ids)] == prompt.ids
    form = prompt.reply_format
    read = {index: ["", []] for index, message in enumerate(chat) if message["role"] == "assistant"}
    for start, end in runs(example):
        before = Prompt.from_ids(example.ids[:start], tools=tools, reply_format=form)
        stream = ReplyStream(tok, before, parse_tools=bool(tools and form and form.calls))
        content, reasoning, found = run(stream, [example.ids[start:end]])
        read[example.message_indices[start]][0] += reasoning + content
        read[example.message_indices[start]][1] += [(n, json.loads(a)) for n, a in found]
    for index, (text, found) in read.items():
        message = chat[index]
        kept = [message.get(key) or "" for key in ("reasoning", "content")]
        kept = [part.strip() for part in kept if part.strip() in prompt.text]
        for part in kept:
            assert part in text, (index, text)
            text = text.replace(part, "", 1)
        # Apriel's finished turns lack the opener of their reasoning, so its closer is content.
        text = text.replace("[BEGIN FINAL RESPONSE]", "")
        # With a borrowed tokenizer, the closer is text, and may share a token with the next "<".
        assert re.fullmatch(r">?\s*(<[^<>]+>\s*<?|\[e~\[|\s)*", text), (index, text)
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        assert found == [(f["name"], json.loads(f["arguments"])) for f in functions], index


def drawn_chat(seed, has_tools):
    """Each text is a word of its own, but a user may say what the assistant then says."""
    chance = random.Random(seed)
    middles = ["", " 🦉", ".", " a\n\nb"]
    words = (f"Q{number}é{chance.choice(middles)}z" for number in range(99))
    chat = [says("system", next(words))] * chance.randint(0, 1)
    for turn in range(chance.randint(1, 3)):
        chat.append(says("user", asked := next(words)))
        for step in range(chance.randint(0, 2) * has_tools):
            ids = [f"call{turn}{step}{at}00" for at in range(chance.randint(1, 2))]
            listed = [calls(json.dumps({"word": next(words)}), i)["tool_calls"][0] for i in ids]
            chat.append(says("assistant", "", tool_calls=listed))
            chat += [result(chance.choice(["", next(words)]), call_id) for call_id in ids]
        chat.append(says("assistant", chance.choice([asked, next(words)])))
    return chat


@pytest.mark.parametrize("template", template_sweep())
def test_each_masked_run_reads_back_as_its_message(template):
    chosen = Renderer(tokenizer_for(template), chat_template=template.read_text())
    chat_format = internals.chat_format(chosen)
    traits, form = chat_format.traits, chat_format.reply_format
    has_tools = bool(traits.tools and traits.tool_calls and traits.tool_results and form)
    for seed in range(6):
        with_tools = has_tools and seed > 0
        check_runs_read_back(chosen, drawn_chat(seed, with_tools), [TOOL] if with_tools else None)


@pytest.mark.parametrize("model", ["qwen3", "glm-4.6", "llama-3.1", "mistral-nemo"])
def test_real_conversations_read_back(model):
    for chat in conversations("tau-bench-airline")[:3]:
        check_runs_read_back(renderer(model), chat["messages"], chat["tools"])


def test_a_rollout_keeps_its_sampled_ids_in_the_mask():
    tok, chosen = load("smollm2"), renderer("smollm2")
    prompt = chosen.render(CHAT[:2])
    assert prompt.mask == [0] * len(prompt.ids)
    # The first reply is spelled letter by letter, and the second is cut off before its end.
    first = [*(tok.token_id(char) for char in "Hello"), tok.token_id("<|im_end|>")]
    second = encode(tok, "A bi")
    for sampled in (first, second):
        prompt = pickle.loads(pickle.dumps(chosen.extend(prompt, sampled, [CHAT[3]])))
    pairs = zip(prompt.ids, prompt.mask, strict=True)
    groups = groupby(pairs, lambda pair: pair[1])
    assert [[i for i, _ in group] for is_masked, group in groups if is_masked] == [first, second]


def test_a_rollout_has_the_mask_of_the_same_conversation_as_an_example():
    tok, chosen = load("smollm2"), renderer("smollm2")
    prompt = chosen.extend(chosen.render(CHAT[:2]), encode(tok, "Hello.<|im_end|>"), [CHAT[3]])
    example = chosen.example(CHAT)
    size = len(prompt.ids)
    assert (prompt.ids, prompt.mask) == (example.ids[:size], example.mask[:size])


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_a_pool_gives_the_same_examples_and_rollouts(kind):
    chosen, sampled = renderer("smollm2"), encode(load("smollm2"), "Hello.<|im_end|>")

    async def work():
        async with TokenizerPool(chosen, kind=kind, size=1) as pool:
            example = await pool.example(CHAT, last_turn_only=True)
            return example, await pool.extend(await pool.render(CHAT[:2]), sampled, [CHAT[3]])

    example, prompt = asyncio.run(work())
    expected = chosen.extend(chosen.render(CHAT[:2]), sampled, [CHAT[3]])
    assert example == chosen.example(CHAT, last_turn_only=True)
    assert (prompt, prompt.mask) == (expected, expected.mask)
