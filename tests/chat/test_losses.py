"""Each text that a template is given is in the prompt, or the conversation is refused."""

import copy
import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests import internals, makers
from tests.chat.helpers import TOOL, calls, renderer, result, says, with_template
from tests.support import data, template_sweep
from tokenlane import InvalidInput, Renderer, Tokenizer

SYSTEM, HI, HELLO = says("system", "Be brief."), says("user", "Hi"), says("assistant", "Hello")
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"


def writes(where="true", text="m.content", over="messages"):
    """A template that writes this text of each message for which the condition holds."""
    return (
        f"{{{{ tools | tojson if tools }}}}{{% for m in {over} %}}{{% if {where} %}}"
        f"<{{{{ m.role }}}}>{{{{ {text} }}}}"
        "{% for c in m.tool_calls or [] %}({{ c.function.arguments | tojson }}){% endfor %}"
        "{% endif %}{% endfor %}"
    )


LOSSY = {
    "only the last": writes("loop.last"),
    "only the first": writes("loop.first"),
    "the last twelve": writes(over="messages[-12:]"),
    "no assistant": writes("m.role != 'assistant'"),
    "no system": writes("m.role != 'system'"),
    "no system with tools": writes("m.role != 'system' or not tools"),
    "no system in training": writes("m.role != 'system' or add_generation_prompt"),
    "no system last": writes("m.role != 'system' or not loop.last"),
    "one of a role in a row": writes("loop.first or m.role != loop.previtem.role"),
    "no old results": writes("m.role != 'tool' or loop.revindex < 3"),
    "no user after a result": writes("loop.first or loop.previtem.role + m.role != 'tooluser'"),
    "no text beside calls": writes(text="'' if m.tool_calls else m.content"),
    "no old text with calls": writes(
        text="'' if m.tool_calls and loop.revindex > 6 else m.content"
    ),
    "only the first part": writes(text="m.content[0].text if m.content"),
}
STEPS = (
    "user",
    "assistant",
    "system",
    "developer",
    "parts",
    "turn",
    "call",
    "said",
    "two",
    "stray",
)


def conversation(steps):
    """Each text and each call's argument is a different word."""
    words = (f"Q{number}Q" for number in range(1000))
    messages = []
    for number, step in enumerate(steps):
        if step in ("call", "said", "two"):
            ids = [f"id{number:05}x{each}" for each in range(2 if step == "two" else 1)]
            made = [calls(json.dumps({"word": next(words)}), id_)["tool_calls"][0] for id_ in ids]
            text = next(words) if step == "said" else None
            messages.append(says("assistant", text, tool_calls=made))
            messages += [result(next(words), id_) for id_ in ids]
        elif step == "stray":
            messages.append(result(next(words)))
        elif step == "parts":
            messages.append(says("user", [{"type": "text", "text": next(words)} for _ in "ab"]))
        elif step == "turn":
            messages += [says("assistant", next(words)), says("user", next(words))]
        else:
            messages.append(says(step, next(words)))
    return messages


def check_nothing_is_lost(render, steps=STEPS):
    rendered = []

    @settings(max_examples=60)
    @example(["user"], False, True)
    @example(["system", "user", "call"], True, True)
    @example(["system", "user", "assistant"], False, False)
    @example(["user", *["turn"] * 7], False, True)
    @example(["user", "turn", "turn", "user", *["turn"] * 3], False, True)
    @example(["user", "turn", "call", "user", "call", "user", *["turn"] * 3], False, True)
    @given(st.lists(st.sampled_from(steps), min_size=1, max_size=14), st.booleans(), st.booleans())
    def check(chosen_steps, has_tools, for_reply):
        messages = conversation(chosen_steps)
        before = copy.deepcopy(messages)
        tools = [TOOL] if has_tools else None
        try:
            written = render(messages, tools=tools, add_generation_prompt=for_reply).text
        except InvalidInput:
            return
        assert [word for word in re.findall(r"Q\d+Q", str(messages)) if word not in written] == []
        assert messages == before
        rendered.append(messages)

    check()
    assert conversation(["user"]) in rendered


def text(source, *messages, **options):
    return renderer("gpt2").render(messages, chat_template=source, **options).text


@pytest.mark.parametrize("path", template_sweep())
def test_a_real_template_writes_each_word_or_is_refused(path):
    # gpt-oss writes the text beside a call as reasoning.
    steps = [step for step in STEPS if step != "said" or "gpt-oss" not in path.name]
    check_nothing_is_lost(with_template(path.stem).render, steps)


@pytest.mark.parametrize("name", LOSSY)
def test_a_lossy_template_writes_each_word_or_is_refused(name):
    def render(messages, **options):
        return renderer("gpt2").render(messages, chat_template=LOSSY[name], **options)

    check_nothing_is_lost(render)


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("only the last", [HI], "<user>Hi"),
        ("only the last", [SYSTEM, HI], "<user>Be brief.\n\nHi"),
        ("one of a role in a row", [HI, HI], "<user>Hi\n\nHi"),
        ("one of a role in a row", [SYSTEM, SYSTEM, HI], "<system>Be brief.\n\nBe brief.<user>Hi"),
        ("no system last", [HI, SYSTEM], "<user>Hi<user>Be brief."),
        ("only the first part", [says("user", ["a", "b"])], "<user>a\nb"),
        (
            "no text beside calls",
            [HI, calls(content="Wait.")],
            '<user>Hi<assistant>Wait.<assistant>({"word": "owl"})',
        ),
    ],
)
def test_a_text_that_would_be_lost_is_moved_to_where_it_is_written(name, messages, expected):
    assert text(LOSSY[name], *messages) == expected


def test_a_repair_is_made_only_with_the_variables_that_need_it():
    source = writes("m.role != 'system' or not enable_thinking")
    assert text(source, SYSTEM, HI, reasoning_effort="none") == "<system>Be brief.<user>Hi"
    assert text(source, SYSTEM, HI, reasoning_effort="low") == "<user>Be brief.<user>Hi"
    source = writes("m.role != 'system' or not documents")
    documents = {"documents": [{"text": "A"}]}
    assert text(source, SYSTEM, HI, template_kwargs=documents) == "<user>Be brief.<user>Hi"


def test_a_refusal_names_the_message_and_the_fix():
    with pytest.raises(
        InvalidInput, match=r"messages\[1\] would be lost: .* assistant .* Leave"
    ) as caught:
        text(LOSSY["no assistant"], HI, HELLO, HI)
    assert caught.value.param == "messages"


CUTTING = {
    "a slice": "m.content[:200]",
    "the end": "m.content[-200:]",
    "the middle": "m.content if m.content | length <= 200 else m.content[:9] ~ m.content[-9:]",
    "truncate": "m.content | truncate(200, leeway=0)",
    "a format": "'%.200s' % m.content",
    "a product": "m.content[:2 * 10 * 10]",
    "all or nothing": "m.content if m.content | length <= 200 else '(too long)'",
    "words": "m.content.split()[:4 * 10] | join(' ')",
    "twice": "m.content[:200] ~ m.content[:200]",
    "escaped": "m.content[:200] | upper | tojson(ensure_ascii=true)",
}
FITS = "owls " * 39 + "hoot!"


@pytest.mark.parametrize("name", CUTTING)
def test_a_text_is_refused_from_the_length_at_which_it_is_cut(name):
    source = writes(text=CUTTING[name])
    assert FITS in text(source, HI, HELLO, says("user", FITS)).lower()
    with pytest.raises(InvalidInput, match=r"messages\[2\] would be lost: .* cuts .* Shorten"):
        text(source, HI, HELLO, says("user", f"{FITS} a"))


@pytest.mark.parametrize("limit", ["3000", "100000", "32 * 1024", "2 ** 15"])
def test_a_cut_is_found_however_long_the_limit_is(limit):
    source = f"{{% set limit = {limit} %}}" + writes(text="m.content[:limit]")
    assert text(source, says("user", "a" * 3000)) == "<user>" + "a" * 3000
    with pytest.raises(InvalidInput, match="would be lost"):
        text(source, says("user", "a" * 100_001))


def test_a_cut_is_found_with_the_variables_that_cause_it():
    source, long = writes(text="m.content[:limit | default(none)]"), says("user", "a" * 9000)
    assert text(source, long) == "<user>" + long["content"]
    with pytest.raises(InvalidInput, match="would be lost"):
        text(source, long, template_kwargs={"limit": 8999})
    with pytest.raises(InvalidInput, match="would be lost"):
        text(writes(text="m.content[:most.user]"), long, template_kwargs={"most": {"user": 8999}})


def test_a_cut_is_found_in_the_middle_of_a_long_chat():
    old_results = "m.content[:limit] if m.role == 'tool' and not loop.last else m.content"
    source = "{% set limit = 50 %}" + writes(text=old_results)
    steps = [calls(), result()] * 6
    assert FITS in text(source, HI, *steps, calls(), result(FITS))
    with pytest.raises(InvalidInput, match=r"messages\[14\] would be lost"):
        text(source, HI, *steps, calls(), result(FITS), *steps)


@pytest.mark.parametrize("arguments", [{"word": FITS}, {"word": "owl", "at": list(range(99))}])
def test_a_call_whose_arguments_are_cut_is_refused(arguments):
    source = writes().replace(
        "c.function.arguments | tojson", "(c.function.arguments | tojson)[:99]"
    )
    assert '({"word": "owl"})' in text(source, HI, calls())
    with pytest.raises(InvalidInput, match=r"messages\[1\] would be lost: .* tool call"):
        text(source, HI, calls(json.dumps(arguments)))


def test_a_text_that_would_be_cut_is_moved_to_where_it_is_whole():
    source = writes(text="m.content[:50] if m.role == 'system' else m.content")
    assert text(source, SYSTEM, HI) == "<system>Be brief.<user>Hi"
    assert text(source, says("system", FITS), HI) == f"<user>{FITS}<user>Hi"


def test_a_control_token_in_a_text_hides_no_cut():
    source, said = writes(text="m.content[:200]"), says("user", "<|endoftext|>" + FITS[13:])
    assert text(source, said, trust_control_tokens=True) == "<user>" + said["content"]
    with pytest.raises(InvalidInput, match="would be lost"):
        text(source, said)


def test_old_reasoning_stays_removed():
    later = [result(), HELLO, HI]
    assert "Qold" not in renderer("qwen3").render([HI, calls(reasoning="Qold"), *later]).text
    assert "Qold" not in renderer("gpt-oss").render([HI, calls(content="Qold"), *later]).text


@pytest.mark.parametrize("turns", [0, 1, 8])
def test_nemos_system_prompt_stands_where_mistral_common_puts_it(turns):
    reference = makers.mistral_reference("tekken-v3")
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    messages = [SYSTEM, *[HI, HELLO] * turns, says("user", "An owl?"), calls(), result("[1]")]
    request = ChatCompletionRequest.from_openai(copy.deepcopy(messages), [TOOL])
    expected = reference.encode_chat_completion(request).tokens
    tok = Tokenizer.load(makers.mistral_file("tekken-v3"))
    source = data("templates", f"{NEMO}.jinja").read_text()
    assert Renderer(tok, chat_template=source).render(messages, tools=[TOOL]).ids == expected


def test_nemo_lists_the_tools_once_however_many_calls_have_text():
    steps = [calls(content="Qwait"), result()] * 3
    written = with_template(NEMO).render([HI, *steps], tools=[TOOL]).text
    assert (written.count("Qwait"), written.count("[AVAILABLE_TOOLS]")) == (3, 1)


def test_a_chat_that_grows_is_not_sampled_again(monkeypatch):
    chosen, messages = with_template(NEMO), [SYSTEM, HI, *[calls(), result()] * 6]
    chosen.render(messages, tools=[TOOL])
    runs = internals.record_template_runs(monkeypatch, chosen)
    chosen.render([*messages, calls(), result()], tools=[TOOL])
    assert len(runs) == 1


def without_ids(message):
    message = copy.deepcopy(message)
    message.pop("tool_call_id", None)
    for call in message.get("tool_calls", ()):
        del call["id"]
    return message


def ids_in(messages):
    """The ids that Mistral Nemo's template writes for calls, and for results."""
    written = with_template(NEMO).render(messages, tools=[TOOL]).text
    return re.findall(r'"id": "(\w+)"', written), re.findall(r'"call_id": "(\w+)"', written)


def test_calls_without_ids_get_ids_that_their_results_share_and_later_turns_keep():
    messages = list(map(without_ids, conversation(["user", "two", "call"])))
    called, answered = ids_in(messages)
    assert called == answered
    assert len(set(called)) == 3
    assert ids_in(messages[:4])[0] == called[:2]


def test_an_id_that_only_a_call_or_its_result_has_is_shared_and_not_made_up_again():
    first = [without_ids(calls()), without_ids(result())]
    [made_up], _ = ids_in([HI, *first])
    second = [calls(call_id=made_up), without_ids(result())]
    third = [without_ids(calls()), result(call_id="resultsID")]
    called, answered = ids_in([HI, *first, *second, *third])
    assert called == answered
    assert called[1:] == [made_up, "resultsID"]
    assert called[0] != made_up


def test_no_id_is_made_up_for_a_call_that_was_sampled():
    nemo = renderer("mistral-nemo")
    with pytest.raises(InvalidInput, match="tool_call_id"):
        nemo.extend(nemo.render([HI], tools=[TOOL]), [2], [without_ids(result())])


def test_empty_ids_count_as_none():
    called, answered = ids_in([HI, *[calls(call_id=""), result(call_id="")] * 2])
    assert called == answered
    assert len(set(called)) == 2


@pytest.mark.parametrize(
    "roles",
    [("System", "User", "Assistant"), ("SYSTEM", "human", "gpt"), ("system", "Human", "bot")],
)
def test_other_names_of_the_usual_roles_are_trained_on_alike(roles):
    usual = [SYSTEM, HI, HELLO]
    renamed = [message | {"role": role} for message, role in zip(usual, roles, strict=True)]
    assert renderer("smollm2").example(renamed) == renderer("smollm2").example(usual)


def test_a_template_keeps_the_roles_that_it_has_in_place_of_the_usual_ones():
    source = writes("m.role in ('human', 'bot')")
    assert text(source, says("human", "Hi"), says("bot", "Yo")) == "<human>Hi<bot>Yo"
