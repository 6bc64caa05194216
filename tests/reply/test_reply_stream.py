import gc
import json
import random
import sys
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import internals
from tests.reply.replies import TOOLS, encode, run, spelled, start, with_marker_tokens
from tests.support import load
from tokenlane import Detokenizer, InvalidInput, Prompt, ReplyStream

CALL = '<tool_call>\n{"name": "f", "arguments": {"s": "Next: x"}}\n</tool_call>'
PARSED = ("f", '{"s": "Next: x"}')
TURN = "<|im_start|>assistant\n"


@pytest.fixture
def tok():
    return with_marker_tokens()


def read(tok, text, reason="stop", **options):
    return run(start(tok, "hermes", **options), encode(tok, text), reason)


def test_deltas_and_message_have_openai_shapes(tok):
    reply = start(tok, "hermes")
    deltas = reply.push(encode(tok, f"<think>\nHm\n</think>\n\nOk.\n{CALL}<|im_end|>"))
    call_id = reply.message["tool_calls"][0]["id"]
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": ""}}
    assert deltas == [
        {"reasoning": "Hm"},
        {"content": "Ok."},
        {"tool_calls": [{"index": 0, **call}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": PARSED[1]}}]},
    ]
    call["function"]["arguments"] = PARSED[1]
    message = {"role": "assistant", "content": "Ok.", "reasoning": "Hm", "tool_calls": [call]}
    assert reply.message == message
    assert (reply.finish_reason, reply.stop_reason) == ("tool_calls", None)
    assert reply.push(13) == reply.finish("abort") == []


def test_stops_do_not_fire_in_reasoning_or_arguments(tok):
    assert read(tok, "<think>Next: add</think>7 Next: x", stop="Next:") == ("7 ", "Next: add", [])
    assert read(tok, f"Nex{CALL}", stop="Next:") == ("Nex", "", [PARSED])


@pytest.mark.parametrize(
    ("stop", "include", "expected"),
    [
        ("Next:", False, ("", "a ", [])),
        ("Next:", True, ("", "a Next:", [])),
        ("</think>", False, ("", "a Next: b", [])),
        ("think>c", False, ("", "a Next: b</", [])),
        (" b</th", True, ("", "a Next: b</th", [])),
        (": x", False, ("c", "a Next: b", [("f", '{"s": "Next')])),
    ],
)
def test_an_option_makes_stops_fire_anywhere(tok, stop, include, expected):
    reply = start(tok, "hermes", stop=stop, stop_anywhere=True, include_stop_str_in_output=include)
    assert run(reply, encode(tok, f"<think>a Next: b</think>c{CALL}")) == expected
    assert (reply.finish_reason, reply.stop_reason) == ("stop", stop)


def test_ids_after_a_stop_are_not_counted(tok):
    reply = start(tok, "hermes", stop="fox")
    reply.push(encode(tok, "red fox, blue fox"))
    assert reply.token_count == len(encode(tok, "red fox"))


def test_a_stop_just_before_a_call_ends_the_reply_without_it(tok):
    assert read(tok, f"Ok!{CALL}", stop="!") == ("Ok", "", [])


def test_min_tokens_stop_ids_and_ignore_eos(tok):
    assert read(tok, "a b<|im_end|> b c b", stop=" b", min_tokens=4)[0] == "a b b c"
    assert read(tok, "a<|im_end|>b", ignore_eos=True)[0] == "ab"
    (fox,) = encode(tok, " fox")
    reply = start(tok, "hermes", stop_token_ids=[fox])
    assert run(reply, encode(tok, "a big red fox runs"))[0] == "a big red"
    assert (reply.finish_reason, reply.stop_reason) == ("stop", fox)


@pytest.mark.parametrize("reason", ["length", "abort", "error", "stop"])
def test_every_ending_gives_the_held_back_text(tok, reason):
    reply = start(tok, "hermes", stop="STOP")
    assert reply.push(encode(tok, "go ST\n")) == [{"content": "go "}]
    assert reply.finish(reason) == [{"content": "ST\n"}]
    assert reply.finish_reason == reason


def test_a_cut_call_finishes_with_length(tok):
    reply = start(tok, "hermes")
    assert run(reply, encode(tok, CALL[:-18]), "length") == ("", "", [("f", '{"s": "Next:')])
    assert reply.finish_reason == "length"


def test_only_what_could_become_a_marker_is_held_back(tok):
    reply = start(tok, "hermes", tools=None)
    for text in ("a", " <", "\n", "\n", " b"):
        assert reply.push(encode(tok, text)) == [{"content": text}]
    reply = start(load("smollm2"), "hermes")
    assert reply.push(spelled(tok, "a <tool")) == [{"content": "a "}]
    assert reply.push(spelled(tok, "s")) == [{"content": "<tools"}]


def test_a_spelled_out_marker_stays_text(tok):
    text = f"<think>a</think>{CALL}"
    assert run(start(tok, "hermes"), spelled(tok, text)) == (text, "", [])


def test_a_marker_that_is_no_token_is_matched_as_text():
    assert read(load("smollm2"), f" <think>a</think>b <think>{CALL}") == (
        "b <think>",
        "a",
        [PARSED],
    )


def test_no_text_is_encoded(tok, monkeypatch):
    ids = encode(tok, f"<think>a</think>{CALL}")
    prompt = Prompt.from_ids([], tools=TOOLS, reply_format={"calls": "<tool_call> {call}"})
    encoded = internals.record_encoded_texts(monkeypatch, tok)
    assert run(ReplyStream(tok, prompt), ids)[2] == [PARSED]
    assert encoded == []


@pytest.mark.parametrize("by_id", [True, False])
@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        (f"{TURN}<think>", "half a thou", ("", "half a thou", [])),
        ("Q: why?\n<think>\n", "a</think>b", ("b", "a", [])),
        (f"{TURN}<think>\n", "<think>\na</think>b", ("b", "a", [])),
        (f"{TURN}<think>\n\n</think>\n\n", "b", ("b", "", [])),
        (f"{TURN}<think>cut<|im_end|>\n{TURN}", "b", ("b", "", [])),
        (f"<|im_start|>user\n<think>{CALL[:30]}<|im_end|>\n{TURN}", "b", ("b", "", [])),
        (f"{TURN}<think>\n{'so ' * 900}and\n", "on</think>b", ("b", "on", [])),
        (f"{TURN}<think>a</think>Dear\n", "\nSir", ("\nSir", "", [])),
        (f"{TURN}Dear\n", CALL, ("", "", [PARSED])),
        (f"{TURN}{CALL[:15]}", CALL[15:], ("", "", [PARSED])),
        (f"{TURN}{CALL[:15]}", 'p" and on', ('p" and on', "", [])),
        (f"{TURN}{CALL}{CALL[:-18]}", CALL[-18:], ("", "", [PARSED])),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_reply_goes_on_from_its_prompt(tok, by_id, prompt, output, expected):
    tok = tok if by_id else load("smollm2")
    assert read(tok, output, "length", prompt=prompt) == expected


def test_a_prompt_that_ends_mid_character_is_not_echoed():
    assert ReplyStream(load("gpt2"), Prompt.from_ids([4883, 12520, 99])).push(231) == [
        {"content": "🦉"}
    ]


def test_in_reasoning_follows_each_id(tok):
    reply = start(tok, "hermes", prompt=f"{TURN}<think>\n")
    seen = [reply.in_reasoning]
    for token_id in (ids := encode(tok, "a\n</think>b")):
        reply.push(token_id)
        seen.append(reply.in_reasoning)
    assert seen == [True, True, True, False, False]
    assert reply.reasoning_end_id == ids[2]
    assert start(tok, "gpt_oss").reasoning_end_id is None


def test_a_call_closes_reasoning_but_a_mention_does_not(tok):
    assert read(tok, f"<think>a\n{CALL}") == ("", "a", [PARSED])
    assert read(tok, "<think>use <tool_call> {x}</think>b") == ("b", "use <tool_call> {x}", [])


def test_calls_stay_text_without_tools_or_when_turned_off(tok):
    assert read(tok, f"<think>a</think>{CALL}", parse_tools=False) == (CALL, "a", [])
    assert read(tok, CALL, tools=None) == (CALL, "", [])
    assert read(tok, CALL, tools=None, parse_tools=True) == ("", "", [PARSED])


def test_tools_with_no_known_format_are_refused():
    with pytest.raises(InvalidInput, match="hermes") as caught:
        start(load("smollm2"), None)
    assert caught.value.param == "reply_format"
    assert run(start(load("smollm2"), None, parse_tools=False), [28])[0] == ","


def test_the_format_falls_back_to_the_tokenizers_own():
    tok = load("qwen3")
    assert run(start(tok, None), encode(tok, CALL)) == ("", "", [PARSED])


def test_a_formats_own_end_of_turn_ends_the_reply():
    tok = load("gpt-oss")
    reply = start(tok, None, prompt="<|start|>assistant")
    reply.push(
        encode(tok, "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}<|call|>a")
    )
    assert (reply.finish_reason, reply.message["content"]) == ("tool_calls", None)


def test_token_bytes_are_true_and_padded_ids_have_none():
    reply = ReplyStream(load("gpt2"), Prompt.from_ids([]))
    assert (reply.token_bytes(12520), reply.token_bytes(50300)) == (b" \xf0\x9f", b"")
    assert reply.push(50300) == []


@pytest.mark.parametrize(
    "options",
    [{"min_tokens": -1}, {"stop_token_ids": ["a"]}, {"stop_token_ids": 3}, {"stop": [""]}],
)
def test_bad_options_are_named(tok, options):
    with pytest.raises(InvalidInput) as caught:
        start(tok, "hermes", **options)
    assert [caught.value.param] == list(options)


def test_bad_arguments_are_refused_and_the_stream_goes_on(tok):
    with pytest.raises(InvalidInput, match="from_ids"):
        ReplyStream(tok, [1, 2])
    reply = start(tok, "hermes")
    reply.push(28)
    for bad in (lambda: reply.push([True]), lambda: reply.push([28, -1]), lambda: reply.finish("")):
        with pytest.raises(InvalidInput):
            bad()
    assert reply.push(28) == [{"content": ","}]
    assert reply.message["content"] == ",,"


@pytest.mark.parametrize("streams", [1500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_interleaved_streams_stay_apart_and_leave_nothing_behind(tok, streams):
    prompt = Prompt.from_ids(encode(tok, f"{TURN}<think>"), tools=TOOLS, reply_format="hermes")
    script = '{0}</think>{0}🦉<tool_call>{{"name":"f","arguments":{{"n":{0}}}'
    outputs = [encode(tok, script.format(number)) for number in range(streams)]

    def interleave(count):
        live = {number: ReplyStream(tok, prompt, stop="🦉!") for number in range(count)}
        alive = weakref.WeakSet(live.values())
        shuffler = random.Random(0)
        for at in range(0, 40, 8):
            for number in shuffler.sample(list(live), len(live)):
                live[number].push(outputs[number][at : at + 8])
                if number % 3 == 0 and number % 4 * 8 == at:
                    del live[number]
        assert len(alive) == len(live) == count * 2 // 3
        for number, reply in live.items():
            message = reply.message
            assert (message["reasoning"], message["content"]) == (str(number), f"{number}🦉")
            assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"n": number}

    interleave(30)
    gc.collect()
    gc.disable()  # Streams must go when they are dropped, and not when the collector next runs.
    try:
        before = sys.getallocatedblocks()
        interleave(streams)
        assert ReplyStream not in map(type, gc.get_objects())  # isinstance wakes lazy proxies.
        gc.collect()
        assert sys.getallocatedblocks() - before < 400
    finally:
        gc.enable()


def test_compiled_formats_do_not_keep_a_tokenizer_alive():
    tok = load("bert").with_added_tokens(["<think>"])
    start(tok, "hermes")
    core = weakref.ref(internals.core_of(tok))
    del tok
    gc.collect()
    assert core() is None


def test_with_no_format_it_stops_where_a_detokenizer_does():
    tok = load("gpt2")
    stops = st.lists(st.text("ab ", min_size=1, max_size=4), max_size=3)

    @given(st.text("ab 🦉"), stops, st.integers(0, 4), st.booleans(), st.booleans())
    def check(text, stop, least, include, anywhere):
        options = {"stop": stop, "min_tokens": least, "include_stop_str_in_output": include}
        plain, ids = Detokenizer(tok, **options), encode(tok, text)
        reply = start(tok, None, tools=None, stop_anywhere=anywhere, **options)
        assert run(reply, ids, "length")[0] == plain.push(ids) + plain.finish()
        assert (reply.stop_reason, reply.token_count) == (plain.stop_reason, plain.token_count)

    check()


def test_the_space_that_a_template_puts_before_a_turn_is_no_content(tok):
    assert read(tok, f" {CALL}", prompt="<sep>assistant:") == ("", "", [PARSED])
    phi = load("phi-3")
    assert run(start(phi, None, "Hi<|assistant|>", tools=None), encode(phi, "So on"))[0] == "So on"


def test_a_skipped_token_amid_held_text_leaves_no_trace(tok):
    assert read(tok, "a\n<|im_start|>\nb", stop="x") == ("a\n\nb", "", [])
    assert read(tok, "a\n<|im_start|>\nb", stop="\n\n") == ("a", "", [])
