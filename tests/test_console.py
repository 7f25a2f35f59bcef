"""The console, in headless Chromium against a live system. SEALBUS_SCREENSHOTS names a folder to leave pictures in."""

import os
import shutil
from pathlib import Path

import pytest
from conftest import PATIENCE, Domain
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=window.attacked=1>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def system(request, tmp_path_factory):
    """Readings flow from `west` to `east`, by way of `north` and of `south`."""
    made = Domain(tmp_path_factory.mktemp("console"), "--no-relay --console 127.0.0.1:0")
    request.addfinalizer(made.close)
    made.link = made.authority.stderr.split("console: ")[1].split()[0]
    made.relays = {}
    for name in ("west", "east", "north", "south"):
        made.enrol(name, flags="--kind relay")
        made.relays[name] = made.start(name, "relay --listen 127.0.0.1:0")
    for ends in ("west north", "west south", "north east", "south east"):
        made.admin(f"link add {ends}")
    made.admin("stream add grid")
    made.enrol("meter", "publish grid", flags="--at west")
    made.enrol("operator", "subscribe grid", flags="--at east")
    made.enrol("analyst", f"subscribe grid --where \"site <> '{MARKUP}'\" --fields 'hz,<b>kv</b>'", flags="--pad 4KiB")
    rows = (f"{1700000000 + row / 50:.2f},confidential,50\n" for row in range(30_000))
    (made.folder / "readings.csv").write_text("time,site,hz\n" + "".join(rows))
    for member in ("operator", "analyst"):
        made.start(member, "sub grid")
    made.start("meter", "pub grid readings.csv --time-field time --realtime")
    return made


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser, system):
    opened, errors, asked = browser.new_page(viewport={"width": 1200, "height": 800}), [], []
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    opened.on("request", lambda request: asked.append(request.url))
    opened.goto(system.link)
    yield opened
    opened.close()
    assert errors == [] and all(url.startswith(system.link.split("?")[0]) for url in asked)


def photograph(page, name):
    if folder := os.environ.get("SEALBUS_SCREENSHOTS"):
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder) / f"{name}-{scheme}.png", full_page=True)


def test_a_relay_fails_and_recovers(page, system):
    north, summary = page.locator(".server", has_text="north"), page.get_by_role("status")
    expect(summary).to_have_text("All is well.")
    expect(north).to_contain_text("relay, up")
    system.relays["north"].kill()
    expect(north).to_contain_text("relay, down")
    expect(summary).to_contain_text("relay north is down")
    expect(page.locator("#routes")).to_contain_text("west → south → east")
    photograph(page, "failed")
    system.start("north", "relay")
    expect(summary).to_have_text("All is well.")
    expect(north).to_contain_text("relay, up")
    expect(page.locator(".link.down")).to_have_count(0)
    photograph(page, "recovered")


def test_it_plots_the_stream_and_follows_a_rotation_without_showing_content(page, system):
    expect(page.locator("figcaption", has_text="Latency")).to_contain_text("at worst")
    expect(page.locator("figcaption", has_text="Events a second")).not_to_contain_text("second0 in")
    system.admin("rotate grid")
    key = system.admin("streams --json").json()[0]["views"][0]["key_version"]
    for member in ("meter", "operator"):
        expect(page.locator("#processes tr", has_text=member)).to_contain_text(f"view 0, key {key}pad,aes-256-gcm")
    assert "confidential" not in page.content()


def test_markup_in_a_filter_or_a_field_name_is_shown_as_text(page):
    row = page.locator("article tr", has_text="analyst")
    expect(row).to_contain_text(MARKUP)
    expect(row).to_contain_text("<b>kv</b>")
    assert row.locator("img, b").count() == 0 and page.evaluate("window.attacked") is None


def test_a_missing_or_wrong_token_is_refused(page, system):
    for link in (system.link.split("?")[0], system.link[:-1] + "x"):
        assert page.goto(link).status == 401
        assert "grid" not in page.content()


def test_it_works_by_keyboard_and_keeps_the_focus(page):
    expect(page.locator("#choice option")).to_have_count(2)
    for _ in range(5):
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    with page.expect_response("**/overview"):
        expect(page.locator("#choice")).to_have_value("grid")
    expect(page.locator("#choice")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    expect(page.get_by_role("button", name="Pause", pressed=True)).to_be_focused()
