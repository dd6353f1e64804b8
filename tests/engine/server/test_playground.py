"""The page at `/`, in headless Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import tiny
from tests.helpers.serving import CHAT

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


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
    page.fill("#key", "sesame")
    page.fill("#max-tokens", "2")
    page.click("#run")
    expect(page.locator("#verdict")).to_contain_text("Same text")
