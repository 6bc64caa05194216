"""The page, in Chromium."""

import json
import shutil

import pytest

from tests.chat.helpers import TOOL, says
from tests.chat.test_images import asks, picture
from tests.engines.llama import llama_server, write_gguf
from tests.engines.replay import events
from tests.engines.serving import free_port, replayed
from tests.serving import serve
from tests.support import HUB, folder, load

pytestmark = pytest.mark.full

# Left alone, Chromium calls its maker's hosts as it starts.
LOOPBACK_ONLY = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-proxy-server"),
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
LOW = {"viewport": {"width": 1366, "height": 625}}
NARROW = {"viewport": {"width": 320, "height": 640}}
CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}
DIALOGUE = [says("user", "Name a bird."), says("assistant", "An owl."), says("user", "Another.")]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    playwright.expect.set_options(timeout=20_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY)


@pytest.fixture
def visit(browser):
    """Opens a server's page, and afterwards checks that it asked nobody else and raised nothing."""
    pages, faults = [], []

    def open_page(server, name="127.0.0.1", **options):
        page, origin = browser.new_page(**options), str(server.base_url.copy_with(host=name))
        page.on("request", lambda r: r.url.startswith((origin, "data:")) or faults.append(r.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(origin)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def expect(page, selector):
    from playwright.sync_api import expect

    return expect(page.locator(selector))


def shows(page, selector, text):
    expect(page, selector).to_contain_text(text)


def enter_text(page, text):
    page.fill("#text", text)
    shows(page, "#tokens", text)


def enter_chat(page, body):
    page.check("#as-chat")
    page.fill("#messages", json.dumps(body))


def paste(page, selector, text):
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.focus(selector)
    page.keyboard.press("Control+a")
    page.keyboard.press("Control+v")


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_text_shows_as_tokens_by_keyboard_alone(visit, smollm2):
    page = visit(smollm2)
    for key in ("Tab", "Tab", "Control+a"):
        page.keyboard.press(key)
    page.keyboard.type("Hello world<|im_end|>")
    shows(page, "#count", "3 of 8,192 tokens: 8,189 left")
    for key in (*["Tab"] * 5, "Space", "Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page, "#tokens .token").to_have_text(["19556", "905", "2"])
    shows(page, "#detail", 'id 905 · " world" · bytes 20 77 6f 72 6c 64')
    page.keyboard.press("End")
    shows(page, "#detail", "control token")


def test_typed_markup_stays_text(visit, smollm2):
    page, markup = visit(smollm2), '<img src=x onerror="window.ran=1"><b>bold</b>'
    enter_text(page, markup)
    enter_chat(page, [says("user", markup)])
    shows(page, "#share-list", markup)
    page.check("#as-output")
    page.fill("#output", markup)
    shows(page, "#parsed", markup)
    enter_chat(page, [says("user", [{"type": "<b>x</b>"}])])
    shows(page, "#error", "<b>x</b>")
    assert page.locator("img, b").count() == 0


def test_a_whole_body_shows_its_shares_in_light_and_dark(visit, qwen3):
    body = {
        "messages": DIALOGUE,
        "tools": [TOOL],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    count = len(qwen3.post("/v1/chat/completions/render", json=body).json()["token_ids"])
    backgrounds = set()
    for scheme in ("light", "dark"):
        page = visit(qwen3, color_scheme=scheme)
        enter_chat(page, body | {"model": "gpt-5"})
        shows(page, "#count", f"{count} of 40,960 tokens")
        expect(page, "#send").to_be_hidden()
        page.click("#share-list >> text=3 user")
        shows(page, "#detail", '"Another" · bytes 41 6e 6f 74 68 65 72 · in message 3 (user)')
        expect(page, "#tokens [aria-selected=true]").to_be_in_viewport()
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_the_training_mask_is_what_stays_in_colour(visit, smollm2):
    page = visit(smollm2)
    enter_chat(page, DIALOGUE[:2])
    page.check("#training")
    expect(page, "#tokens .token:not(.muted)").to_have_text(["An", " owl", ".", "<|im_end|>"])


def test_each_example_of_a_conversation_can_be_chosen(visit, qwen3):
    page = visit(qwen3)
    turns = [says("assistant", bird, reasoning="Hm") for bird in ("owl", "hen")]
    enter_chat(page, [DIALOGUE[0], turns[0], DIALOGUE[2], turns[1]])
    page.check("#training")
    shows(page, "#notes", "example 1 of 2, since the template removes old reasoning")
    expect(page, "#parts .soft").to_have_text(["Trains on message 2", "Trains on message 4"])
    page.focus("#parts :checked")
    page.keyboard.press("ArrowDown")
    shows(page, "#notes", "example 2 of 2")
    trained = page.locator("#tokens .token:not(.muted)").all_text_contents()
    assert "".join(trained) == "<think>↵Hm↵</think>↵↵hen<|im_end|>"
    expect(page, "#parts :checked").to_be_focused()


def test_how_a_body_was_read_and_what_it_lost_are_shown(visit, qwen3):
    page = visit(qwen3)
    body = {"messages": DIALOGUE, "tools": [TOOL], "system": "Be brief.", "<b>": 1}
    enter_chat(page, body)
    shows(page, "#notes", "Read as Chat Completions, going by a function tool.")
    shows(page, "#notes", "Fields that are ignored: system, <b>.")
    page.select_option("#protocol", "messages")
    shows(page, "#notes", "Tools that are left out: function.")
    page.check("#as-compare")
    shows(page, "#notes", "The first request: Tools that are left out: function.")


def test_an_episode_shows_its_sampled_ids_and_its_forks(visit, smollm2_front):
    server, path = smollm2_front.server, "/episodes/<b>run"
    server.put(path)
    page = visit(server, **NARROW)
    page.check("#as-episode")
    page.fill("#episode", "other")
    shows(page, "#error", "The episode 'other' is unknown")
    page.fill("#episode", f"http://host{path}/v1")
    shows(page, "#notes", "no reply yet")
    edited = [*DIALOGUE[:2], says("user", "More.")]
    for messages, text in [(DIALOGUE[:1], "An owl."), (DIALOGUE, "A hen."), (edited, "<b>Jay")]:
        ids = smollm2_front.engine.says(text)
        server.post(f"{path}/v1/chat/completions", json={"messages": messages})
    fork = server.get(path).json()["sequences"][1]["fork"]
    page.click("#refresh")
    shows(page, "#parts", f"from sequence 1 at token {fork['position'] + 1}: id")
    shows(page, "#parts", '"Another". Cause: edit.')
    page.click("text=Sequence 2")
    expect(page, "#tokens .fork[aria-selected=true]").to_have_text("More")
    expect(page, "#tokens .token:not(.muted)").to_have_count(len(ids))
    expect(page, "#tokens .inherited").to_have_text(["An", " owl", ".", "<|im_end|>"])
    shows(page, "#share-list", "<b>Jay")
    assert page.locator("b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    server.delete(path)


def test_two_images_behind_the_same_ids_are_told_apart(visit, smolvlm):
    page = visit(smolvlm)
    enter_chat(page, [asks("What is it?", picture((8, 8)))])
    page.check("#as-compare")
    page.fill("#other", json.dumps([asks("What is it?", picture((9, 9)))]))
    shows(page, "#notes", "in message 1 (user): their images differ.")


def test_two_requests_show_where_they_part(visit, smollm2):
    page = visit(smollm2)
    enter_chat(page, DIALOGUE)
    page.check("#as-compare")
    page.fill("#other", json.dumps(DIALOGUE).replace("owl", "eagle"))
    shows(page, "#notes", "in message 2 (assistant)")
    expect(page, "[aria-selected=true]").to_have_text([" owl", " eagle"])
    page.fill("#other", json.dumps([*DIALOGUE, *DIALOGUE[1:]]))
    shows(page, "#notes", "The second goes on from the whole of the first.")
    page.fill("#other", json.dumps({"messages": DIALOGUE, "cache_salt": "a"}))
    shows(page, "#notes", "The two prompts are the same.Their values of cache_salt differ")
    page.fill("#other", "[1,]")
    shows(page, "#error", "The second request: This is not JSON at line 1")


def test_ids_are_read_as_people_paste_them(visit, smollm2):
    page = visit(smollm2)
    page.check("#as-ids")
    for text in ("19556 905\n", "tensor([[19556,\n 905]], device='cuda:0')"):
        page.fill("#ids", "[1, ..., 2]")
        shows(page, "#error", 'Item 2 is "...", which is no token id.')
        page.fill("#ids", text)
        expect(page, "#error").to_be_hidden()
        expect(page, "#tokens").to_have_text("Hello world")


def test_ids_are_read_whole_or_refused_with_the_cause(visit, smollm2):
    page = visit(smollm2)
    read = """async text => {
        const { readIds } = await import("./static/ids.js");
        try { return readIds(text).ids; } catch (error) { return error.message; }
    }"""
    for text in (
        "[9707, 1879] 13 14",
        "9707 [1879, 13] 14",
        "[[9707, 1879], [13, 14]]",
        "(9707,1879,13,14,)",
        "9707;1879\t13\r\n14",
        '{"input_ids": ["9707", "1879", "13", "14"]}',
        "Token ids: `9707, 1879, 13, 14`",
        "ids = torch.LongTensor([9707, 1879, 13, 14])",
        "array([9707, 1879,   13,   14], shape=(4,), dtype=int32)",
        "[np.int64(9707), np.int64(1879), np.uint32(13), 14]",
        "token_id:9707 token_id:1879 token_id:13 token_id:14",
    ):
        assert page.evaluate(read, text) == [9707, 1879, 13, 14], text
    for text, cause in {
        "{'input_ids': [5], 'attention_mask': [1]}": "2 fields here, such as input_ids, attention",
        "[1, 2] and 3": 'Item 3 is "and"',
        "[-100, 2]": '"-100"',
        "[1.5]": '"1.5"',
        "0x1f": '"0x1f"',
        "range(5)": '"range"',
        "[1, 2][0:1]": '"0:1"',
        "9,707 1,879": '"9,707" may be one id or two',
    }.items():
        assert cause in page.evaluate(read, text)


@pytest.mark.extended
def test_a_token_of_spaces_or_of_a_byte_is_named(visit):
    with serve(folder("phi-3")) as server:
        page = visit(server)
        page.check("#as-ids")
        for ids, words in {
            "29871": '" " · a space · bytes 20',
            "259": '"  " · 2 spaces',
            "35": "a space",
            "13": "LINE FEED",
            "231 187 153": "part of a character · bytes e4",
            "258": "not valid UTF-8 · bytes ff",
        }.items():
            page.fill("#ids", ids)
            shows(page, "#detail", f"id {ids.split()[0]} ")
            shows(page, "#detail", words)


def test_an_output_is_parsed_and_broken_arguments_are_flagged(visit, qwen3):
    page = visit(qwen3)
    page.check("#as-output")
    call = '<tool_call>{"name": "f", "arguments": {"a": '
    page.fill("#output", f"<think>Hm</think>Ok{call}1}}}}</tool_call>{call}")
    expect(page, "#parsed pre").to_have_text(["Hm", "Ok", '{"a": 1}', '{"a":'])
    expect(page, "#parsed h2").to_have_text(["Reasoning", "Content", "Call to f", "Call to f"])
    expect(page, "#parsed .bad").to_have_count(1)
    shows(page, "#notes", "offers no tools")


def test_a_reply_streams_in_and_can_be_stopped_or_fail(visit):
    with replayed("qwen3") as front:
        page = visit(front.server)
        ids = front.engine.says("<think>\nHm\n</think>\n\nAn owl.")
        enter_chat(page, DIALOGUE)
        shows(page, "#tokens", "Another.")
        front.engine.script = lambda body: [*events(ids)[:-2], 30.0]
        page.click("#send")
        expect(page, "#reply pre").to_have_text(["Hm", "An owl"])
        page.click("text=Stop")
        shows(page, "#reply-state", "Stopped.")
        front.settles()
        front.engine.script = lambda body: [*events(ids)[:-2], None]
        page.click("#send")
        shows(page, "#reply-state", "The reply failed.")
        front.engine.script = lambda body: events(ids)
        page.click("#send")
        shows(page, "#reply-state", f"{len(ids)} tokens. Finish reason: stop.")
        page.click("#reply-ids")
        expect(page, "#ids").to_have_value(json.dumps(ids))
        expect(page, "#tokens").to_have_text("<think>↵Hm↵</think>↵↵An owl.<|im_end|>")


@pytest.mark.parametrize("window", [LOW, NARROW], ids=["low", "narrow"])
def test_a_long_reply_fits_and_stays_until_its_request_changes(visit, smollm2_front, window):
    page = visit(smollm2_front.server, **window)
    ids = smollm2_front.engine.says("A line\n" * 80 + "w" * 200)
    smollm2_front.engine.script = lambda body: [0.3, *events(ids)]
    enter_chat(page, {"messages": DIALOGUE * 5, "system": "A", "n": 1, "w" * 90: 1})
    shows(page, "#notes", "ignored")
    page.click("#send")
    for kind in ("output", "compare", "ids", "episode", "text", "chat"):
        page.check(f"#as-{kind}")
        expect(page, "#reply").to_be_visible(visible=kind == "chat")
    shows(page, "#reply-state", f"{len(ids)} tokens. Finish reason: stop.")
    shows(page, "#notes", "ignored")
    assert page.evaluate("document.documentElement.scrollWidth") == window["viewport"]["width"]
    if window is LOW:
        for part in ("#tokens", "#detail", "#reply", "#send"):
            expect(page, part).to_be_in_viewport(ratio=0.99)
        assert page.locator("#tokens").bounding_box()["height"] > 120
    page.check("#training")
    expect(page, "#reply").to_be_visible()
    page.fill("#messages", json.dumps(DIALOGUE))
    expect(page, "#reply").to_be_hidden()


@pytest.mark.slow
def test_send_shows_what_a_real_llama_cpp_answers(visit, tmp_path):
    write_gguf(tmp_path / "smollm2.gguf")
    port = free_port()
    flags = ("--engine", "llama.cpp", "--engine-url", f"http://127.0.0.1:{port}")
    with llama_server(tmp_path / "smollm2.gguf", port), serve(HUB["smollm2"], *flags) as server:
        page = visit(server)
        question = says("user", "What is the capital of France?")
        enter_chat(page, {"messages": [question], "temperature": 0, "max_tokens": 12})
        page.click("#send")
        shows(page, "#reply pre", "Paris")
        page.click("#reply-ids")
        shows(page, "#tokens", "Paris")


def test_a_failure_marks_the_result_as_stale_and_can_be_retried(visit, smollm2):
    page = visit(smollm2)
    enter_text(page, "one")
    failures = {
        "cannot be reached": lambda route: route.abort(),
        "proxy in front of the server answered with status 502": lambda route: route.fulfill(
            status=502, body="<html>Bad Gateway"
        ),
        "cut off": lambda route: route.fulfill(body='{"model": "Sm'),
    }
    for sentence, fail in failures.items():
        page.route("**/page/text", fail, times=1)
        page.fill("#text", sentence)
        shows(page, "#error", sentence)
        expect(page, "#stale").to_be_visible()
        page.click("#retry")
        shows(page, "#tokens", sentence)
        expect(page, "#stale").to_be_hidden()


def test_under_another_name_a_server_with_no_key_serves_nothing(visit, smollm2):
    page = visit(smollm2, "other.test")
    shows(page, "#error", "--allowed-origins")
    assert page.evaluate("fetch('/tokenizer_info').then(answer => answer.status)") == 403


def test_a_page_of_another_site_cannot_make_the_server_generate(browser, smollm2, smollm2_front):
    smollm2_front.engine.says("Hi")
    page = browser.new_page()
    post = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "a"}'})"""
    for site, replies in [(smollm2, 0), (smollm2_front.server, 1)]:
        page.goto(str(site.base_url.join("/version")))
        page.evaluate(post, str(smollm2_front.server.base_url.join("/v1/completions")))
        assert len(smollm2_front.engine.bodies) == replies
    page.close()


@pytest.mark.parametrize("name", ["127.0.0.1", "llm.test"])
def test_it_asks_for_the_api_key_and_warns_at_the_limit(visit, name):
    with serve(folder("gpt2"), "--api-key", "sesame", "--max-model-len", "5") as server:
        page = visit(server, name)
        shows(page, "#error", "needs its API key")
        for wrong in ("sesamé", "barley"):
            page.fill("#key", wrong)
            shows(page, "#error", "This API key is wrong" + (":" if "é" in wrong else "."))
        page.fill("#key", "sesame")
        for count, words in [(4, "1 left"), (5, "no room for a reply"), (7, "2 too many")]:
            page.fill("#text", " a" * count)
            shows(page, "#count", f"{count} of 5 tokens: {words}")
            is_red = page.eval_on_selector("#meter", "meter => meter.value > meter.high")
            assert is_red == (page.get_attribute("#count", "class") == "bad") == (count >= 5)
        assert "sesame" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_the_input_and_its_tokens_agree_after_a_reload_and_after_going_back(visit, smollm2):
    page = visit(smollm2)
    enter_chat(page, DIALOGUE)
    page.reload()
    for _ in range(2):
        expect(page, "#messages").to_be_visible()
        expect(page, "#messages").to_have_value(json.dumps(DIALOGUE))
        shows(page, "#tokens", "Another.")
        page.goto(str(smollm2.base_url.join("/health")))
        page.go_back()


def test_pasted_line_endings_are_kept_or_else_it_says_so(visit, smollm2):
    page = visit(smollm2, **CLIPBOARD)
    paste(page, "#text", "a\r\nb")
    expect(page, "#tokens").to_have_text("a␍↵b")
    paste(page, "#text", "a\nb")
    expect(page, "#tokens").to_have_text("a↵b")
    paste(page, "#text", "a\r\nb\nc")
    shows(page, "#input-note", "all changed to CRLF")


def test_crlf_goes_with_the_text_that_had_it(visit, smollm2):
    page = visit(smollm2, **CLIPBOARD)
    paste(page, "#text", "a\r\nb")
    page.keyboard.type("\nc")
    expect(page, "#tokens").to_have_text("a␍↵b␍↵c")
    page.keyboard.press("Control+a")
    page.keyboard.type("x")
    expect(page, "#tokens").to_have_text("x")
    page.keyboard.press("Control+z")
    expect(page, "#tokens").to_have_text("a␍↵b␍↵c")
    page.keyboard.press("Control+a")
    page.keyboard.type("\nx\ny")
    expect(page, "#tokens").to_have_text("↵x↵y")
    paste(page, "#text", "a\r\nb")
    for key in ("Backspace", "Backspace", "Enter", "z"):
        page.keyboard.press(key)
    expect(page, "#tokens").to_have_text("a↵z")


def test_whatever_is_shown_can_be_found(visit, smollm2):
    page = visit(smollm2)
    page.fill("#text", "See #42, id:7 and #2\nor ↵\tso\u200b\n")
    shows(page, "#tokens", "‹200B›")
    counts = {"#42": 1, "id:7": 1, "#2": 2, "↵": 3, "2↵or": 1, "⇥so": 1, "‹200b›": 1}
    for query, count in counts.items():
        page.fill("#search", query)
        expect(page, "#matches").to_have_text(f"1 of {count}")
    page.check("#show-ids")
    page.fill("#search", str(load("smollm2").encode("See")[0]))
    expect(page, "#matches").to_have_text("1 of 1")


def test_find_is_a_few_stops_from_the_editor_in_a_long_chat(visit, smollm2):
    page = visit(smollm2)
    enter_chat(page, DIALOGUE[:2] * 80)
    expect(page, "#share-list label").to_have_count(161)
    for _ in range(4):
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    shows(page, "#detail", "in message 1 (user)")
    page.keyboard.press("Tab")
    expect(page, "#search").to_be_focused()


def test_a_key_wins_over_a_resting_mouse_and_a_click_pins(visit, smollm2):
    page = visit(smollm2)
    page.fill("#text", "one two three\n" * 200)
    shows(page, "#count", "800 of")
    page.hover("#tokens-1")
    shows(page, "#detail", "Token 2 ")
    page.focus("#tokens")
    page.keyboard.press("End")
    page.keyboard.press("ArrowUp")
    page.hover("#tokens-790")
    shows(page, "#detail", "Token 796 ")
    page.click("#tokens-792")
    page.hover("#tokens-793")
    shows(page, "#detail", "Token 793 ")
    page.keyboard.press("Escape")
    page.hover("#tokens-794")
    shows(page, "#detail", "Token 795 ")


def test_on_a_phone_a_tapped_tokens_detail_is_in_sight_and_nothing_is_too_wide(visit, smollm2):
    page = visit(smollm2, **PHONE)
    page.fill("#text", "one two " * 300)
    shows(page, "#count", "601 of")
    page.tap("#tokens-1")
    shows(page, "#detail", '" two"')
    expect(page, "#detail").to_be_in_viewport(ratio=0.99)
    too_wide = "rows => rows.filter(row => row.scrollWidth > row.clientWidth + 1).length"
    assert page.eval_on_selector_all(".row", too_wide) == 0
    for kind in ("chat", "compare", "ids", "output", "episode"):
        with page.expect_response("**/page/*"):
            page.check(f"#as-{kind}")
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_zero_width_character_is_shown_and_named(visit, smollm2):
    page = visit(smollm2)
    page.fill("#text", "a\u200bb")
    page.click("#tokens >> text=‹200B›")
    shows(page, "#detail", "U+200B ZERO WIDTH SPACE")


def test_ids_are_copied_as_a_list(visit, smollm2):
    page = visit(smollm2, **CLIPBOARD)
    text = "Hello world again\n" * 500
    ids = load("smollm2").encode(text)
    page.fill("#text", text)
    shows(page, "#count", "2,000 of")
    page.click("#copy")
    assert json.loads(clipboard(page)) == ids
    page.focus("#tokens")
    page.keyboard.press("Control+a")
    page.keyboard.press("Control+c")
    assert clipboard(page) == text
    page.check("#show-ids")
    page.click("#tokens-0")
    page.hover("#tokens-1")
    page.mouse.down()
    end = page.locator("#tokens-5").bounding_box()
    page.mouse.move(end["x"] + 20, end["y"] + 10, steps=5)
    page.mouse.up()
    page.keyboard.press("Control+c")
    assert json.loads(clipboard(page)) == ids[1:6]


def test_the_copied_ids_are_those_that_are_shown_and_are_named(visit, smollm2):
    def rendered(messages):
        answer = smollm2.post("/v1/chat/completions/render", json={"messages": messages})
        return answer.json()["token_ids"]

    page = visit(smollm2, **CLIPBOARD)
    enter_chat(page, DIALOGUE)
    page.check("#as-compare")
    page.fill("#other", json.dumps(DIALOGUE[:1]))
    shows(page, "#count", f"and {len(rendered(DIALOGUE[:1]))} tokens")
    page.click("#other-tokens [aria-selected=true]")
    page.click("#copy")
    shows(page, "#detail", "ids of the first request.")
    assert json.loads(clipboard(page)) == rendered(DIALOGUE)
    page.fill("#messages", "[")
    expect(page, "#stale").to_be_visible()
    page.click("#copy-other")
    shows(page, "#detail", "of the second request, as shown. That is out of date.")
    assert json.loads(clipboard(page)) == rendered(DIALOGUE[:1])
    page.check("#as-chat")
    shows(page, "#error", "not JSON")
    expect(page, "#tokens").to_have_text("")
    expect(page, "#copy").to_be_disabled()


@pytest.mark.parametrize(("first", "last", "by"), [(4, 1203, "drag"), (1999, 800, "shift")])
def test_a_highlight_of_many_screens_is_copied_whole(visit, smollm2, first, last, by):
    def point_at(index, is_at_end):
        page.eval_on_selector("#tokens", f"box => box.scrollTop = {index // 4 * 24 - 100}")
        box = page.wait_for_selector(f"#tokens-{index}").bounding_box()
        page.mouse.move(box["x"] + (box["width"] - 2 if is_at_end else 2), box["y"] + 9, steps=2)

    page = visit(smollm2, **CLIPBOARD)
    paste(page, "#text", "Hello world again\n" * 500)
    shows(page, "#count", "2,000 of")
    point_at(first, first > last)
    page.mouse.down()
    if by == "shift":
        page.mouse.up()
        page.keyboard.down("Shift")
    point_at(last, first < last)
    if by == "shift":
        page.mouse.down()
        page.keyboard.up("Shift")
    page.mouse.up()
    point_at(400, False)
    page.keyboard.press("Control+c")
    shows(page, "#detail", "Copied 1,200 tokens of the text.")
    assert clipboard(page) == "Hello world again\n" * 300


def test_a_drag_past_the_edge_scrolls_and_highlights_as_far_as_it_came(visit, smollm2):
    page = visit(smollm2, **CLIPBOARD)
    paste(page, "#text", "Hello world again\n" * 5000)
    shows(page, "#count", "20,000 of")
    page.hover("#tokens-0")
    page.mouse.down()
    page.hover("#detail")
    page.wait_for_selector("#tokens-300", state="attached")
    page.mouse.up()
    page.keyboard.press("Control+c")
    count = int(page.inner_text("#detail").split()[1].replace(",", ""))
    assert 250 < count < 20_000


def test_each_of_200000_tokens_can_be_reached_and_few_are_drawn(visit, smollm2):
    page = visit(smollm2, **CLIPBOARD)
    paste(page, "#text", " one two three" * 50_000 + " red owl" + " one two three" * 16_666)
    shows(page, "#count", "200,000 of")
    [owl] = load("smollm2").encode(" owl")
    for query, place in [("Red o", "150,001"), ("#123,456", "123,456"), (f"id:{owl}", "150,002")]:
        page.fill("#search", query)
        shows(page, "#detail", f"Token {place} ")
        expect(page, "#tokens [aria-selected=true]").to_be_in_viewport()
    page.fill("#search", "three")
    page.keyboard.press("Shift+Enter")
    shows(page, "#matches", "66,666 of 66,666")
    page.focus("#tokens")
    for key, token in [("Home", 0), ("End", 199_999), ("ArrowLeft", 199_998)]:
        page.keyboard.press(key)
        expect(page, f"#tokens-{token}[aria-selected=true]").to_be_in_viewport()
    assert page.locator(".token").count() < 2000
