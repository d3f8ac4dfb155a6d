"""The HTML report, in a real browser."""

import pytest
from selenium.webdriver import ActionChains, Keys

from hvd_debug.diagnosis import diagnose
from hvd_debug.reports.html import render_html
from hvd_debug.verdict import Finding, Side, Stall, Verdict
from tests.browser import set_screen, start_browser
from tests.unit.report_samples import hung_job

HOSTILE = "\"'></title></pre></svg><img src=x onerror=alert(1)><script>alert(1)</script>\u202e\x1b"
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


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def test_the_page_shows_the_whole_diagnosis(browser, visit):
    visit(hung_job(4))
    assert texts(browser, "h1")[0].startswith("Rank 2 (node1")
    assert texts(browser, ".source .current") == ["open(p).read()"]
    assert texts(browser, "#map .cause") == ["2"]
    assert texts(browser, "#map .waiting") == ["0", "1", "3"]
    assert texts(browser, "#graph .who") == ["Ranks 0-1,3", "Rank 2"]
    assert texts(browser, "#stacks .tag") == ["rank 2", "ranks 0-1,3"]
    assert texts(browser, "#operations tbody tr:first-child td") == ["waiting 74 s", "awaited"]
    assert texts(browser, ".finding")[0].count("KMP_AFFINITY=scatter (unset on 0-1,3)") == 1


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize(("size", "width"), [(4, 1280), (4, 390), (4096, 1280), (4096, 390)])
def test_the_page_is_readable(browser, visit, size, width, scheme):
    visit(hung_job(size, late=[size - 2]), width=width, scheme=scheme)
    assert len(texts(browser, "#map .cell")) == size
    assert texts(browser, "#map .cause") == [str(size - 2)]
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script(LOWEST_CONTRAST) >= 4.5  # WCAG AA
    background = browser.execute_script("return getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 128) == (scheme == "dark")


def test_the_map_and_the_search_work_by_keyboard(browser, visit):
    visit(hung_job(4))
    for _ in range(10):
        if browser.switch_to.active_element.get_attribute("id") != "map":
            press(browser, Keys.TAB)
    assert texts(browser, "#readout") == ["Rank 2 on node1: Cause"]
    press(browser, Keys.ARROW_UP, Keys.ARROW_RIGHT)
    assert texts(browser, "#readout") == ["Rank 1 on node0: Waiting"]
    press(browser, Keys.ENTER)
    assert texts(browser, "#ranks tbody tr:not([hidden]) th") == ["0-1,3"]
    press(browser, Keys.ESCAPE, Keys.TAB, "/", "3.WEIGHT")
    assert texts(browser, "#operations tbody tr:not([hidden]) th") == ["allreduce.3.weight"]
    assert texts(browser, "#matches") == ["1 of 6 rows"]


def test_text_from_the_job_stays_text(browser, visit):
    tags = "return [...document.querySelectorAll('*')].map((e) => e.tagName)"
    visit(hung_job(4))
    ordinary = browser.execute_script(tags)
    visit(hung_job(4, text=HOSTILE))
    assert browser.execute_script(tags) == ordinary
    text = texts(browser, "main")[0]
    assert "<script>alert(1)</script>\\u202e\\x1b" in text and text.isprintable()


def test_the_policy_would_stop_a_script_that_got_in(browser, visit):
    visit(hung_job(4))
    add = "const s = document.createElement('script'); s.text = 'window.ran = 1'; document.body"
    assert browser.execute_script(f"{add}.append(s); return window.ran") is None
    assert "Content Security Policy" in browser.get_log("browser")[0]["message"]


def test_a_verdict_from_a_log_needs_no_snapshot(browser, visit):
    finding = Finding("lagging", [900_000], [0, 1], ["grad"], "possible", "a rank is late")
    stalls = [Stall([900_000], ["grad"], 3, True)]
    visit(None, Verdict("hung", 1_000_000, finding.summary, [finding], stalls))
    assert texts(browser, "#stalls tbody td") == ["rank 900000", "grad (cut off)", "3"]
    assert texts(browser, "#graph .suspect .who") == ["Rank 900000"]
    assert len(texts(browser, "#map .suspect")) == 1 and not texts(browser, ".cause")


def test_a_cycle_is_drawn_closed(browser, visit):
    sides = [Side([rank], ["recv"], waits_for=[(rank + 1) % 3]) for rank in range(3)]
    finding = Finding("deadlock", [0, 1, 2], [], ["recv"], "certain", "a cycle", sides=sides)
    visit(None, Verdict("hung", 3, finding.summary, [finding]))
    assert texts(browser, "#graph .who") == ["Rank 0", "Rank 1", "Rank 2"]
    assert len(texts(browser, "#graph .arrow")) == 3


def test_a_verdict_with_nothing_in_it_still_makes_a_page(browser, visit):
    visit(None, Verdict("unknown", None, "the output shows nothing"))
    assert texts(browser, "h1") == ["The output shows nothing"]
