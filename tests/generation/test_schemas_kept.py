"""Public schemas as strict tools: each is enforced or refused by name, in JSON and in XML."""

import json
import unicodedata
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.generation.puppet import PUPPET, as_json, as_xml, inside_a_tool, many_tools
from tests.serving import serve
from tests.support import data, folder


@pytest.fixture(scope="module")
def servers():
    kinds = [("hermes", "Obedient"), ("qwen_xml", "Obedient"), ("hermes", "Puppet")]
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                serve(folder("qwen3"), "--reply-format", form, "--engine", f"{PUPPET}:{engine}")
            )
            for form, engine in kinds
        ]


def outcome(server, text, tools, **fields):
    """The arguments or the content, or else one word for what went wrong."""
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "cache_salt": text}
    body |= {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 8000, **fields}
    answer = server.post("/v1/chat/completions", json=body).json()
    if "error" not in answer:
        message = answer["choices"][0]["message"]
        calls = message.get("tool_calls")
        return json.loads(calls[0]["function"]["arguments"]) if calls else message["content"]
    error = answer["error"]
    if error["code"] == 502:
        return "misfit"
    if error["param"] == "forbidden":
        return "forbidden"
    assert (error["code"], "'f'" in error["message"]) == (400, True), error
    return "refused"


@pytest.mark.extended
def test_the_standards_own_suite(servers):
    in_json, in_xml, unheld = servers
    seen = Counter()
    lost = []
    for path in sorted(data("schemas", "json-schema-test-suite").glob("*.json")):
        for group in json.loads(path.read_text()):
            tools = [inside_a_tool(group["schema"])]
            for case in group["tests"]:
                arguments = {"v": case["data"]}
                if not unicodedata.is_normalized("NFC", as_json("f", arguments)):
                    continue  # The engine here encodes its text, and so would normalize it.
                where = (path.name, group["description"], case["description"])
                by_json = outcome(in_json, as_json("f", arguments), tools)
                if by_json == "refused":
                    seen["refused"] += 1
                    break
                by_xml = outcome(in_xml, as_xml("f", arguments), tools)
                by_check = outcome(unheld, as_json("f", arguments), tools)
                if not case["valid"]:
                    assert arguments not in (by_json, by_xml), where
                    assert by_check == "misfit", where
                elif by_json == arguments:
                    # XML has no quotes, so a string that spells another value is read as that.
                    is_same = type(by_xml) is dict and as_xml("f", by_xml) == as_xml("f", arguments)
                    if not (is_same or by_xml == arguments) or by_check != arguments:
                        lost.append((where, by_xml, by_check))
                seen[case["valid"], by_json == arguments] += 1
    assert lost == []
    assert seen[True, True] > 400
    assert seen[False, False] > 200
    assert seen["refused"] < 210


@pytest.mark.extended
def test_schemas_that_a_vendors_api_takes(servers):
    seen = Counter()
    for path in sorted(data("schemas", "kimi-vendor-verifier").glob("*.jsonl")):
        for line in path.read_text().splitlines():
            tools = [inside_a_tool(json.loads(line))]
            results = [outcome(server, "No call.", tools) for server in servers[:2]]
            assert results[0] == results[1], line
            seen[results[0]] += 1
    assert seen["No call."] > 190


@pytest.mark.parametrize("longest", [40, 2000])
def test_a_string_with_a_length_ends_at_its_closer(servers, longest):
    tools = [inside_a_tool({"type": "string", "maxLength": longest})]
    assert outcome(servers[1], as_xml("f", {"v": "abc"}), tools) == {"v": "abc"}
    assert outcome(servers[1], as_xml("f", {"v": "a" * (longest + 1)}), tools) == "forbidden"


@pytest.mark.parametrize(
    ("pattern", "fits", "misfits"),
    [
        (r"^[a-z[\]]+$", "a[b]", "a{"),
        (r"^[\w-.]+\-\_$", "a.-b-_", "a/-_"),
        (r"^[a&&b~~+--]+$", "a&~,", "c"),
        (r"^a{,2}}]$", "a{,2}}]", "aa"),
        (r"^[^]\cI\d$", "é\t7", "é\t٣"),
    ],
)
def test_a_pattern_is_read_as_javascript_reads_it(servers, pattern, fits, misfits):
    tools = [inside_a_tool({"type": "string", "pattern": pattern})]
    for server, write in zip(servers, (as_json, as_xml, as_json), strict=True):
        assert outcome(server, write("f", {"v": fits}), tools) == {"v": fits}
        assert outcome(server, write("f", {"v": misfits}), tools) in ("forbidden", "misfit")


@pytest.mark.parametrize(
    "string", [{"format": "email"}, {"minLength": 9}, {"maxLength": 1}, {"enum": ["none", "1a"]}]
)
def test_a_string_beside_other_types_leaves_them_allowed(servers, string):
    others = [{"type": ["null", "boolean", "array"]}, {"type": "integer", "minimum": 1}]
    tools = [inside_a_tool({"anyOf": [{"type": "string", **string}, *others]})]
    for value in (None, False, 12, ["a", 1]):
        assert outcome(servers[1], as_xml("f", {"v": value}), tools) == {"v": value}
    assert outcome(servers[1], as_xml("f", {"v": -1}), tools) == "forbidden"


@pytest.mark.extended
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_five_hundred_strict_tools(servers, tool_choice):
    # The prompt leaves the tools out, since they would not fit this model's context.
    options = {"tool_choice": tool_choice, "truncate_prompt_tokens": 64}
    for server, write in zip(servers[:2], (as_json, as_xml), strict=True):
        for value, expected in ((3, {"p499_1": 3}), (-3, "forbidden")):
            text = write("tool_499", {"p499_1": value})
            assert outcome(server, text, many_tools(500), **options) == expected


def test_an_enum_of_ten_thousand(servers):
    tools = [inside_a_tool({"enum": [f"city {number}" for number in range(10_000)]})]
    for server, write in zip(servers[:2], (as_json, as_xml), strict=True):
        for city, expected in (("city 9999", {"v": "city 9999"}), ("city 10000", "forbidden")):
            text = write("f", {"v": city})
            assert outcome(server, text, tools, truncate_prompt_tokens=64) == expected


def test_beside_a_format_the_model_may_write_its_own_call_or_the_object(servers):
    tools = [inside_a_tool({"type": "integer"})]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    fields = {"structured_outputs": {"json": schema}}
    for server, write in zip(servers, (as_json, as_xml, as_json), strict=True):
        assert outcome(server, write("f", {"v": 1}), tools, **fields) == {"v": 1}
        assert outcome(server, '{"n": 2}', tools, **fields) == '{"n": 2}'
        for wrong in ("{}", "Hello", write("g", {}), '{"n": 2}' + write("f", {"v": 1})):
            assert outcome(server, wrong, tools, **fields) in ("forbidden", "misfit")


@pytest.mark.parametrize(
    ("schema", "fits", "misfits"),
    [
        ({"type": "array", "uniqueItems": True}, "[1, 2]", "[1, 1]"),
        ({"type": "string", "pattern": "^(?!a)"}, '"b"', '"a"'),
    ],
)
def test_a_field_that_promises_a_schema_gives_no_misfit(servers, schema, fits, misfits):
    server = servers[0]
    for fields in ({"structured_outputs": {"json": schema}}, {"guided_json": schema}):
        assert outcome(server, fits, None, **fields) == fits
        assert outcome(server, misfits, None, **fields) == "misfit"
    best_effort = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert outcome(server, misfits, None, response_format=best_effort) == misfits

    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}
    body |= {"thinking": {"type": "disabled"}, "cache_salt": misfits}
    body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    assert server.post("/v1/messages", json=body).status_code == 502
    streamed = server.post("/v1/messages", json=body | {"stream": True})
    assert "does not fit its schema" in streamed.text
    assert "message_stop" not in streamed.text


def test_a_schema_that_would_take_years_to_check_is_refused(servers):
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    schema = {"not": {"$ref": "#/$defs/d0"}, "$defs": doubling | {"d60": {"minimum": 0}}}
    body = {"prompt": "a", "structured_outputs": {"json": schema}}
    assert "refers too much" in servers[2].post("/v1/completions", json=body).text
