"""The page, in Chromium."""

import json
import shutil

import pytest

from tests.chat.helpers import TOOL, says
from tests.engines.replay import events
from tests.engines.serving import replayed
from tests.serving import serve
from tests.support import folder, load

pytestmark = pytest.mark.full

# Left alone, Chromium calls its maker's hosts as it starts.
LOOPBACK_ONLY = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-proxy-server"),
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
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
    for kind in ("chat", "compare", "ids", "output"):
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
