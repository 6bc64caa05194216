"""What must hold on every engine, with SmolLM2's real weights and the openai client.

A subclass gives the fixtures `front`, and `own_reply`: the engine's greedy answer to QUESTION.
"""

import json
import math

import jsonschema
import openai
import pytest

from tests.support import folder, load

GREEDY = {"temperature": 0, "max_tokens": 12}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "is_big": {"type": "boolean"}},
    "required": ["city", "is_big"],
    "additionalProperties": False,
}
FIND = {"type": "function", "function": {"name": "find", "parameters": SCHEMA}}
# For one format of each kind, the words by which its template is known.
SIGNS_OF_CALLS = {
    "hermes": '<tool_call> "arguments":',
    "qwen_xml": "<function= <tool_call> <parameter=",
    "glm": "<arg_key> <tool_call>",
    "dsml": "｜DSML｜",
    "gemma_4": "<|tool_call>",
    "python_list": "find( <|tool_call_start|>",
    "mistral": "[TOOL_CALLS] [ARGS]",
}
# The model takes much longer to spell the markers of the other formats.
FORMATS = [
    name if name in ("gemma_4", "python_list") else pytest.param(name, marks=pytest.mark.slow)
    for name in SIGNS_OF_CALLS
]


def template_with(signs):
    """SmolLM2's template, taken for another family's. It shows tools only to the probe."""
    own = json.loads((folder("smollm2") / "tokenizer_config.json").read_text())["chat_template"]
    return f"{{# {signs} #}}{{{{ tools | tojson if tools and 'find' not in tools | string }}}}{own}"


class Proofs:
    scores_prompts = True

    def test_greedy_text_is_the_engines_own(self, front, own_reply):
        assert "Paris" in own_reply
        assert front.content(**GREEDY) == "".join(front.deltas(**GREEDY)) == own_reply

    def test_a_whole_reply_of_large_steps_has_the_ids_and_scores_of_a_stream(self, front):
        story = [{"role": "user", "content": "Tell me a long story."}]
        options = {"temperature": 0, "max_tokens": 40, "return_token_ids": True, "logprobs": True}
        [whole] = front.chat(story, **options).choices
        parts = [chunk.choices[0] for chunk in front.chat(story, stream=True, **options)]
        assert len(whole.token_ids) == 40
        assert whole.token_ids == [token_id for part in parts for token_id in part.token_ids]
        scores = [entry.logprob for part in parts for entry in part.logprobs.content]
        assert [entry.logprob for entry in whole.logprobs.content] == pytest.approx(scores, abs=0.1)

    def test_cjk_and_emoji_stream_whole(self, front):
        options = {"structured_outputs": {"choice": ["你好世界🦉"]}, "return_token_ids": True}
        choices = [chunk.choices[0] for chunk in front.chat(stream=True, max_tokens=24, **options)]
        assert "".join(choice.delta.content or "" for choice in choices) == "你好世界🦉"
        ids = [token_id for choice in choices for token_id in choice.token_ids]
        assert load("smollm2").decode(ids, skip_special_tokens=True) == "你好世界🦉"

    def test_output_under_a_schema_validates(self, front):
        wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
        text = front.content(response_format=wanted, temperature=0, max_tokens=48)
        jsonschema.validate(json.loads(text), SCHEMA)

    def test_a_forced_call_fits_its_tool(self, front):
        template = "{{ tools | tojson }}\n{% for m in messages %}{{ m.content }}\n{% endfor %}"
        options = {"tools": [FIND], "tool_choice": FIND, "chat_template": template}
        [choice] = front.chat(temperature=0, max_tokens=80, **options).choices
        assert choice.finish_reason == "tool_calls"
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), SCHEMA)

    @pytest.mark.parametrize("name", FORMATS)
    def test_a_forced_call_is_in_the_formats_own_words(self, front, name):
        signs = SIGNS_OF_CALLS[name]
        options = {"tools": [FIND], "tool_choice": FIND, "chat_template": template_with(signs)}
        [choice] = front.chat(
            temperature=0, max_tokens=260, return_token_ids=True, **options
        ).choices
        written = load("smollm2").decode(choice.token_ids)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None), written
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), SCHEMA)
        assert signs.split()[0] in written

    def test_a_strict_tool_binds_only_a_reply_that_opens_a_call(self, front, own_reply):
        strict = {"type": "function", "function": FIND["function"] | {"strict": True}}
        signs = SIGNS_OF_CALLS["mistral"]
        options = {"tools": [strict], "chat_template": template_with(signs)}
        assert front.content(**GREEDY, **options) == own_reply

        # The model copies the message before, whose call has a number for the city.
        wrong = '[TOOL_CALLS]find[ARGS]{"city": 7, "is_big": true}'
        turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": wrong}]
        options |= {"temperature": 0, "max_tokens": 60, "parallel_tool_calls": False}

        def arguments(**changes):
            [choice] = front.chat([*turns * 4, turns[0]], **options | changes).choices
            return json.loads(choice.message.tool_calls[0].function.arguments)

        assert arguments(tools=[FIND])["city"] == 7
        jsonschema.validate(arguments(), SCHEMA)

    @pytest.mark.parametrize("word", ["Paris", "capital of France", "France is Paris"])
    def test_a_banned_word_that_it_would_say_is_absent(self, front, own_reply, word):
        text = front.content(bad_words=[word], **GREEDY)
        assert word in own_reply
        assert word not in text
        assert text.startswith(own_reply[: own_reply.index(word.split()[-1]) - 1])

    def test_a_banned_word_may_end_inside_a_character(self, front):
        prompt = "你好世界" * 8
        assert front.complete(prompt, **GREEDY).choices[0].text.startswith("你好世界")
        text = front.complete(prompt, bad_words=["好世"], **GREEDY).choices[0].text
        assert text.startswith("你好")
        assert "好世" not in text

    def test_logprobs_rank_the_greedy_token_first(self, front):
        [choice] = front.chat(logprobs=True, top_logprobs=2, temperature=0, max_tokens=3).choices
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
        for entry in choice.logprobs.content:
            first, second = entry.top_logprobs
            assert (first.token, first.logprob) == (entry.token, entry.logprob)
            assert 0.3 < math.exp(first.logprob) + math.exp(second.logprob) <= 1.001

    def test_a_prompts_logprobs_are_those_of_generating_it(self, front):
        [first] = front.complete("One, two,", logprobs=1, temperature=0, max_tokens=2).choices
        whole = "One, two," + first.text
        if not self.scores_prompts:
            with pytest.raises(openai.BadRequestError, match="logprobs of the prompt"):
                front.complete(whole, echo=True, logprobs=1, max_tokens=0)
            return
        [echoed] = front.complete(whole, echo=True, logprobs=1, max_tokens=0).choices
        assert echoed.text == "".join(echoed.logprobs.tokens) == whole
        assert echoed.logprobs.token_logprobs[0] is None
        expected = pytest.approx(first.logprobs.token_logprobs, abs=0.01)
        assert echoed.logprobs.token_logprobs[-2:] == expected
        [ranked] = front.complete(whole, prompt_logprobs=0, max_tokens=1).choices
        own = [next(iter(place.values()))["logprob"] for place in ranked.prompt_logprobs[-2:]]
        assert own == expected

    def test_a_seed_repeats_a_sample_and_its_choices_differ(self, front):
        def texts():
            reply = front.complete("Once", n=2, seed=7, temperature=1.5, top_k=50, max_tokens=4)
            return [choice.text for choice in reply.choices]

        first = texts()
        assert first == texts()
        assert first[0] != first[1]

    def test_bias_and_penalties_reach_the_sampler(self, front):
        options = {"temperature": 0, "max_tokens": 3, "logit_bias": {"4461": 100}}
        assert front.complete("Red", **options).choices[0].text == " blue" * 3
        options = {"temperature": 0, "max_tokens": 6, "prompt": "one two " * 3 + "one"}
        assert front.complete(**options).choices[0].text == " two one" * 3
        assert front.complete(**options, repetition_penalty=2).choices[0].text != " two one" * 3

    def test_a_frequency_penalty_counts_only_the_reply(self, front):
        prompt = "one two " * 20 + "one"
        options = {"temperature": 0, "max_tokens": 2, "frequency_penalty": 2}
        assert front.complete(prompt, **options).choices[0].text == " two one"
        options["max_tokens"] = 16
        assert front.complete(prompt, **options).choices[0].text != " two one" * 8

    def test_bytes_that_are_no_utf_8_become_replacement_characters(self, front):
        [stray] = [i for i in range(300) if load("smollm2").token_bytes(i) == b"\x80"]
        options = {"temperature": 0, "max_tokens": 2, "logit_bias": {str(stray): 100}}
        assert front.complete("Red", **options).choices[0].text == "\ufffd" * 2

    def test_aborted_streams_free_the_engine(self, front):
        for _ in range(4):
            with front.chat(stream=True, ignore_eos=True, max_tokens=1500) as stream:
                next(stream)
        front.settles()
        assert front.content(temperature=0, max_tokens=1) == "The"
