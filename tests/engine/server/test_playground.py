"""The page at `/`, in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from surefoot.engine.server.constraints import structured_outputs_of
from surefoot.engine.server.protocol import ChatRequest
from tests.helpers import tiny
from tests.helpers.serving import CHAT

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
ENDLESS_LINES = {"cache_salt": "slow", "max_tokens": 7000, "response_format": None, "guided_regex": "(a\n){3000}"}


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed; .ci/run installs it")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, server):
    """The playground, checked afterwards for script errors and for requests to other hosts."""
    page = browser.new_page()
    urls = []
    errors = []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", errors.append)
    page.goto(server.url)
    yield page
    page.close()
    assert not errors
    assert all(url.startswith(server.url) for url in urls)


def steer(page, salt):
    """Gives the page's requests this `cache_salt`, which steers the test server's model."""

    def salted(route):
        route.continue_(post_data=route.request.post_data_json | {"cache_salt": salt, "ignore_eos": salt == "slow"})

    page.route(f"**{CHAT}", salted)


def test_both_replies_stream_with_their_sources_and_a_chart(page, server):
    page.fill("#prompt", "Describe a cat")
    page.fill("#schema", json.dumps(tiny.SMALL_PET))
    page.click("#run")
    expect(page.locator("#verdict")).to_contain_text("Same text")
    reply = server.chat(messages=tiny.user("Describe a cat"), temperature=0, extra={"guided_json": tiny.SMALL_PET})
    assert page.locator(".reply").all_text_contents() == [reply.choices[0].message.content] * 2
    assert page.locator("#off .reply span:not(.target)").count() == 0
    expect(page.locator("#on .figures")).to_contain_text("tok/s")

    kinds = page.locator("#on .reply span").evaluate_all("spans => spans.map(span => span.className)")
    counts = {kind: int(page.inner_text(f"[data-kind={kind}]")) for kind in ("grammar", "suffix", "drafter", "target")}
    assert counts == {kind: kinds.count(kind) for kind in counts}
    accepted = [int(share.split("/")[0]) for share in page.locator("#chart .share").all_text_contents()]
    assert sum(accepted) == len(kinds) - counts["target"] > 0
    colours = page.locator("#legend dt").evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")
    assert len(set(colours)) == 4


def test_markup_in_a_reply_or_an_error_stays_text(page):
    page.fill("#schema", json.dumps({"$ref": MARKUP}))
    page.click("#run")
    expect(page.locator("#error")).to_contain_text("<b>bold</b>")
    assert page.locator("#error *").count() == 0
    steer(page, f"say:{MARKUP}")
    page.fill("#schema", "")
    page.click("#run")
    expect(page.locator("#verdict")).to_contain_text("Same text")
    expect(page.locator("#error")).to_be_hidden()
    assert page.locator(".reply").all_text_contents() == [MARKUP] * 2
    assert (page.locator(".reply img, .reply b").count(), page.title()) == (0, "Surefoot playground")


def test_the_notes_on_a_schema_are_shown_until_the_next_run(page):
    page.fill("#schema", json.dumps({"type": "object", "properties": {MARKUP: {"type": "integer", "multiple_of": 10}}}))
    page.fill("#max-tokens", "2")
    page.click("#run")
    expect(page.locator("#verdict")).to_contain_text("Same text")
    expect(page.locator("#warnings li")).to_contain_text(["did you mean 'multipleOf'"])
    assert page.locator("#warnings img").count() == 0
    page.fill("#schema", "")
    page.click("#run")
    expect(page.locator("#warnings")).to_be_hidden()


def test_stop_aborts_the_request(page, server):
    steer(page, "slow")
    page.fill("#schema", "")
    page.fill("#max-tokens", "7000")
    page.click("#run")
    page.wait_for_selector("#on .reply span", state="attached")
    page.click("#stop")
    expect(page.locator("#verdict")).to_have_text("Stopped")
    server.wait_until_empty()


def test_a_key_is_asked_for_and_sent(page):
    def require_key(route):
        if route.request.headers.get("authorization") == "Bearer sesame":
            route.continue_()
        else:
            route.fulfill(status=401)

    page.route("**/v1/**", require_key)
    expect(page.locator("#key")).to_be_hidden()
    page.reload()
    for key, advice in [("", "needs an API key"), ("wrong", "API key field"), ("\u201csesame", "character \u201c")]:
        page.fill("#key", key)
        page.click("#run")
        expect(page.locator("#error")).to_contain_text(advice)
    page.fill("#key", "sesame ")
    page.fill("#max-tokens", "2")
    page.click("#run")
    expect(page.locator("#verdict")).to_contain_text("Same text")


def test_values_are_shaded_and_quotes_are_highlighted(page):
    prompt = f"😀 𠮷 Ana Lee paid {MARKUP}"
    quote = {"type": "string", "x-quote": True}
    schema = {"properties": {"a/b": quote, "last": quote, "what": quote, "id": {"type": "integer"}}}
    value = {"a/b": "Ana Lee", "last": "Lee", "what": "<b>bold</b>", "id": 12345678901234567891}
    steer(page, f"say:{json.dumps(value)}")
    page.fill("#prompt", prompt)
    page.fill("#schema", json.dumps(schema))
    page.click("#run")
    expect(page.locator("#verdict")).to_contain_text("Same text")
    assert page.locator("#source").text_content() == prompt
    assert page.locator("#source mark").all_text_contents() == ["Ana ", "Lee", "<b>bold</b>"]
    assert page.locator("#values .value").all_text_contents()[-4:] == [json.dumps(each) for each in value.values()]
    assert page.locator("#source b, #values b, #source img").count() == 0
    page.locator("#values tr", has_text="/a~1b").focus()
    assert page.locator("#source .picked").all_text_contents() == ["Ana ", "Lee"]

    show = "async fields => (await import('./fields.js')).showFields('', '[1, 2, 3]', fields)"
    page.evaluate(show, {f"/{index}": {"confidence": index / 2, "overridden": not index} for index in range(3)})
    colours = page.locator(".value").evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")
    assert len(set(colours)) == 3
    assert page.locator(".confidence").all_text_contents() == ["0.00", "0.50", "1.00"]
    assert page.locator(".flag").count() == 1


def test_an_empty_schema_asks_for_text_whatever_the_servers_constraint(page):
    page.fill("#schema", " ")
    page.fill("#max-tokens", "2")
    with page.expect_request(f"**{CHAT}") as sent:
        page.click("#run")
    body = ChatRequest(**sent.value.post_data_json)
    assert structured_outputs_of(body, default={"choice": ["yes", "no"]}) is None


def test_the_advice_in_an_error_can_be_followed_on_the_page(page):
    page.fill("#max-tokens", "2")
    page.fill("#schema", '{"type": "string",}')
    page.click("#run")
    expect(page.locator("#error")).to_contain_text(re.compile(r"not JSON .*line 1 column \d+.*; correct it$"))
    page.fill("#schema", json.dumps({"pattern": r"(a)\1"}))
    page.click("#run")
    expect(page.locator("#error")).to_contain_text("untick Strict")
    page.uncheck("#strict")
    page.click("#run")
    expect(page.locator("#verdict")).to_contain_text("Same text")
    expect(page.locator("#warnings")).to_contain_text("dropped: 'pattern'")


def test_a_dead_server_is_named_and_a_silent_one_can_be_stopped(page):
    page.route("**/v1/**", lambda route: route.abort("connectionrefused"))
    page.click("#run")
    expect(page.locator("#error")).to_contain_text("server cannot be reached")
    held = []
    page.route("**/v1/**", lambda route: held.append(route))
    page.click("#run")
    page.click("#stop")
    expect(page.locator("#verdict")).to_have_text("Stopped")
    expect(page.locator("#run")).to_be_enabled()
    for route in held:
        route.abort()


def test_a_phone_shows_the_error_and_the_reply_and_lets_it_be_read(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    page.fill("#schema", "{")
    page.click("#run")
    expect(page.locator("#error")).to_be_in_viewport(ratio=1)

    page.evaluate("scrollTo(0, 0)")
    page.route(f"**{CHAT}", lambda route: route.continue_(post_data=route.request.post_data_json | ENDLESS_LINES))
    page.fill("#schema", "")
    page.click("#run")
    page.wait_for_function("() => document.querySelector('#on .reply').scrollTop > 50")
    expect(page.locator("#on .reply")).to_be_in_viewport(ratio=0.9)
    expect(page.locator("#stop")).to_be_in_viewport()
    height = page.locator("#on .reply").evaluate("reply => { reply.scrollTop = 0; return reply.scrollHeight }")
    page.wait_for_function("height => document.querySelector('#on .reply').scrollHeight > height", arg=height)
    assert page.locator("#on .reply").evaluate("reply => reply.scrollTop") == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.click("#stop")
    server.wait_until_empty()


def test_a_reload_keeps_the_form(page):
    form = {"#prompt": "Mine", "#schema": "", "#seed": "7"}
    for selector, text in form.items():
        page.fill(selector, text)
    page.reload()
    assert {selector: page.input_value(selector) for selector in form} == form
