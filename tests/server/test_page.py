import json
import shutil

import pytest

from tests.chat.helpers import TOOL
from tests.serving import serve
from tests.support import folder

# Left alone, Chromium calls its maker's hosts as it starts.
LOOPBACK_ONLY = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


def test_tokens_gives_text_bytes_and_the_control_flag(smollm2):
    body = smollm2.post("/tokens", json={"prompt": "世<|im_end|>"}).json()
    assert body["tokens"] == [
        {"id": 7906, "text": "", "bytes": "e4 b8", "control": False},
        {"id": 240, "text": "世", "bytes": "96", "control": False},
        {"id": 2, "text": "<|im_end|>", "bytes": b"<|im_end|>".hex(" "), "control": True},
    ]


def test_tokens_counts_all_but_shows_a_bounded_number(smollm2):
    body = smollm2.post("/tokens", json={"prompt": " a" * 30_000}).json()
    assert (body["count"], len(body["tokens"])) == (30_000, 20_000)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY)


@pytest.fixture
def visit(browser):
    """Opens a server's page, and afterwards checks that it asked nobody else and raised nothing."""
    pages, faults = [], []

    def open_page(server, **options):
        page, origin = browser.new_page(**options), str(server.base_url)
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

    return lambda text: expect(page.locator(selector)).to_contain_text(text, timeout=20_000)


@pytest.mark.full
def test_text_shows_as_tokens_by_keyboard_alone(visit, smollm2):
    page = visit(smollm2)
    for key in ("Tab", "Tab", "Control+a"):
        page.keyboard.press(key)
    page.keyboard.type("Hello world<|im_end|>")
    expect(page, "#count")("3 of 8,192 tokens")
    for key in ("Tab", "Space", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert page.locator("#tokens span").all_text_contents() == ["19556", "905", "2"]
    expect(page, "#detail")('id 905 · " world" · bytes 20 77 6f 72 6c 64')
    page.keyboard.press("End")
    expect(page, "#detail")("control token")


@pytest.mark.full
def test_typed_markup_stays_text(visit, smollm2):
    page, markup = visit(smollm2), '<img src=x onerror="window.ran=1"><b>bold</b>'
    page.fill("#text", markup)
    expect(page, "#tokens")(markup)
    page.check("#as-chat")
    page.fill("#messages", json.dumps([{"role": "user", "content": [{"type": "<b>x</b>"}]}]))
    expect(page, "#error")("<b>x</b>")
    assert page.locator("img, b").count() == 0


@pytest.mark.full
def test_a_chat_with_tools_in_light_and_dark(visit, qwen3):
    backgrounds = set()
    for scheme in ("light", "dark"):
        page = visit(qwen3, color_scheme=scheme)
        page.check("#as-chat")
        page.fill("#tools", json.dumps([TOOL]))
        expect(page, "#tokens")("look_up")
        controls = page.locator("#tokens .control").all_text_contents()
        assert controls.count("<|im_start|>") == 3
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


@pytest.mark.full
def test_it_asks_for_the_api_key_and_warns_past_the_limit(visit):
    with serve(folder("gpt2"), "--api-key", "sesame", "--max-model-len", "5") as server:
        page = visit(server)
        expect(page, "#error")("API key")
        page.fill("#key", "sesame")
        page.fill("#text", " a" * 7)
        expect(page, "#count")("7 of 5 tokens: 2 too many")
