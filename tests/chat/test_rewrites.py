"""Templates whose trees are changed write what stock Jinja does, where that runs them."""

import time

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import nodes

from tests.chat.helpers import TOOL, calls, result, run_template, says
from tests.support import data, load
from tokenlane import Renderer
from tokenlane.chat.templates import rewrites
from tokenlane.chat.templates.sandbox import Sandbox

TESTS = st.sampled_from(["ns.on", "not ns.on", "i > 1", "i.real", "not i.real", "loop.first"])
BODIES = st.sampled_from(
    [
        "",
        "{{ i }}",
        "{% set ns.on = true %}",
        "{% set ns.on = i > 1 %}",
        "{% set ns.n = i %}{% set ns.on = not ns.on %}",
    ]
)
ELSE = st.just("") | BODIES.map("{% else %}".__add__) | BODIES.map("{% elif i > 2 %}".__add__)


def source(name):
    return data("templates", f"{name}.jinja").read_text()


@pytest.mark.extended
@pytest.mark.parametrize("items", ["range(5)", "[0, 3, 0, 2][:]"])
@pytest.mark.parametrize("after", ["", "{{ i }}", "{% else %}never"])
@settings(max_examples=40)
@given(TESTS, BODIES, ELSE, st.sampled_from(["true", "false"]))
def test_a_loop_that_may_end_early_writes_the_same(items, after, test, body, otherwise, start):
    text = (
        f"{{% set ns = namespace(on={start}, n=0) %}}{{% for i in {items} %}}"
        f"{{% if {test} %}}{body}{otherwise}{{% endif %}}{after}{{% endfor %}}{{{{ ns.on, ns.n }}}}"
    )
    assert run_template(text) == jinja2.Template(text).render()


@pytest.mark.parametrize(
    ("name", "count"), [("google-gemma-4-31B-it", 2), ("openai-gpt-oss-120b", 1)]
)
def test_searches_through_all_messages_end_early(name, count):
    tree = rewrites.parse(Sandbox(), source(name))
    assert len(list(tree.find_all(nodes.Break))) == count


def test_a_queue_works_as_in_jinja_without_a_sandbox():
    text = (
        "{% set q = namespace(ids=[]) %}{% for i in range(3) %}{% set _ = q.ids.append(i * 2) %}"
        "{% endfor %}{% set first = q.ids.pop(0) %}{{ first, q.ids }}"
    )
    assert run_template(text) == jinja2.Template(text).render() == "(0, [2, 4])"


def test_a_queue_never_changes_the_callers_list():
    text = "{% set q = namespace(ids=given) %}{% set _ = q.ids.append(2) %}{{ q.ids }}{{ given }}"
    assert run_template(text, given=[1]) == "[1, 2][1]"


def test_kimi_k2_names_each_result_after_its_call():
    renderer = Renderer(load("smollm2"), chat_template=source("Kimi-K2-Instruct"))
    text = renderer.render([says("user", "Hi"), *[calls(), result()] * 2], tools=[TOOL]).text
    for number in (0, 1):
        assert f"## Return of functions.look_up:{number}\n" in text


def test_firefunction_gets_the_tools_and_the_date_unless_they_are_given():
    template = source("fireworks-ai-llama-3-firefunction-v2")
    renderer = Renderer(load("smollm2"), chat_template=template)
    text = renderer.render([says("user", "Hi")], tools=[TOOL]).text
    assert '"name": "look_up"' in text
    assert time.strftime(" %Y.") in text
    own = {"functions": "[]", "datetime": "Monday"}
    assert "[]\nToday is Monday." in renderer.render([says("user", "Hi")], template_kwargs=own).text
