"""A template gets the nearest reasoning effort that it takes."""

import pytest

from tests.chat.helpers import renderer, says
from tests.serving import serve
from tests.support import folder, load
from tokenlane import InvalidInput


def taking(*levels):
    return (
        f"{{% if reasoning_effort is defined and reasoning_effort not in {list(levels)} %}}"
        "{{ raise_exception('No such effort.') }}{% endif %}"
        "{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }}"
    )


def text(source, **options):
    return renderer("gpt2").render([says("user", "Hi")], chat_template=source, **options).text


@pytest.mark.parametrize(
    ("levels", "asked", "expected"),
    [
        (("low", "medium", "xhigh"), "medium", "medium True"),
        (("low", "medium", "xhigh"), "high", "xhigh True"),
        (("low", "medium", "xhigh"), "max", "xhigh True"),
        (("low", "medium", "xhigh"), "minimal", "low True"),
        (("low", "medium", "xhigh"), "none", "low False"),
        (("medium", "max"), "high", "medium True"),
        (("none", "high"), "minimal", "none False"),
        (("no_think", "low", "high"), "none", "no_think False"),
        (("low", "deep"), "deep", "deep True"),
    ],
)
def test_an_effort_becomes_the_nearest_level_and_on_a_tie_the_higher(levels, asked, expected):
    assert text(taking(*levels), reasoning_effort=asked) == f"Hi {expected}"


@pytest.mark.parametrize(
    "options", [{"reasoning_effort": "hgih"}, {"template_kwargs": {"reasoning_effort": "high"}}]
)
def test_an_unknown_word_and_a_templates_own_variable_are_passed_as_they_are(options):
    with pytest.raises(InvalidInput, match="No such effort"):
        text(taking("low", "xhigh"), **options)


def test_each_protocol_gets_the_nearest_level(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(taking("low", "medium", "xhigh"))
    chat = [says("user", "Hi")]
    bodies = {
        "/v1/chat/completions": {"messages": chat, "reasoning_effort": "high"},
        "/v1/responses": {"input": chat, "reasoning": {"effort": "high"}},
        "/v1/messages": {"messages": chat, "max_tokens": 9, "output_config": {"effort": "high"}},
    }
    with serve(folder("smollm2"), "--chat-template", str(template)) as server:
        for path, body in bodies.items():
            ids = server.post(f"{path}/render", json=body).json()["token_ids"]
            assert load("smollm2").decode(ids) == "Hi xhigh True"
