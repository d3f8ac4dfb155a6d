"""Opens the HTML report in a browser, and reads it as its user would."""

import pytest
from selenium.webdriver import ActionChains

from hvd_debug.diagnosis import diagnose
from hvd_debug.reports.html import render_html
from tests.browser import set_screen, start_browser

LOWEST_CONTRAST = """
const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((c) => c / 255)
  .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4))
  .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
const behind = (e) => getComputedStyle(e).backgroundColor === "rgba(0, 0, 0, 0)"
  ? behind(e.parentElement) : getComputedStyle(e).backgroundColor;
return Math.min(...[...document.querySelectorAll("header *, main *")]
  .filter((e) => !e.closest("svg") && e.textContent.trim())
  .map((e) => light(getComputedStyle(e).color) / light(behind(e)))
  .map((ratio) => Math.max(ratio, 1 / ratio)));
"""


@pytest.fixture(scope="module")
def browser():
    with start_browser() as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    def visit(snapshot, verdict=None, **screen):
        page = tmp_path / "page.html"
        page.write_text(render_html(verdict or diagnose(snapshot), snapshot), encoding="utf-8")
        set_screen(browser, **screen)
        browser.get(page.as_uri())
        assert browser.get_log("browser") == []  # no script error, and nothing blocked
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []

    return visit


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
    return [" ".join(text.split()) for text in browser.execute_script(script, selector)]


def elements(browser, selector):
    return browser.find_elements("css selector", selector)


def card(browser):
    """The lines of the first card, by their label."""
    return {
        fact.find_element("tag name", "dt").text: [
            " ".join(line.text.split()) for line in fact.find_elements("tag name", "li")
        ]
        for fact in elements(browser, ".finding:first-child .facts > div")
    }


def shown_ranks(browser):
    return texts(browser, "#ranks tbody tr:not([hidden]) th")


def search(browser, text):
    browser.execute_script("document.activeElement.blur()")
    press(browser, "/")
    # Pasted, since Chromium ignores a page that changes its history for hundreds of quick keys.
    browser.execute_cdp_cmd("Input.insertText", {"text": text})


def search_text(browser):
    return browser.execute_script("return document.getElementById('search').value")


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def shows_its_end(browser, selector):
    script = """
    const box = document.querySelector(arguments[0]), text = box.firstChild;
    const [outer, inner] = [box, text].map((e) => e.getBoundingClientRect());
    return inner.top < outer.top && inner.bottom <= outer.bottom;
    """
    return browser.execute_script(script, selector)
