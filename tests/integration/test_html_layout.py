"""The HTML report is legible on any screen, and the job's text stays text in it."""

from dataclasses import replace

import pytest

from hvd_debug.diagnosis import diagnose
from tests import page
from tests.browser import set_screen
from tests.page import (
    LOWEST_CONTRAST,
    elements,
    shows_its_end,
    texts,
)
from tests.unit import report_samples as samples
from tests.unit.report_samples import hung_job

HOSTILE = "\"'></title></pre></svg><img src=x onerror=alert(1)><script>alert(1)</script>\u202e\x1b"
OUT_OF_SIGHT = """
return [...document.querySelectorAll("tbody tr > *, #search")]
  .filter((e) => e.textContent.trim() || e.id)
  .filter((e) => !e.offsetWidth || e.scrollWidth > e.clientWidth + 1
    || e.getBoundingClientRect().right > e.closest("section").getBoundingClientRect().right)
  .map((e) => e.outerHTML);
"""

browser, visit = page.browser, page.visit  # fixtures


@pytest.mark.parametrize("size", [4, 4096])
def test_the_page_is_readable(browser, visit, size):
    visit(hung_job(size, late=[size - 2]))
    assert len(texts(browser, "#map .cell")) == size
    assert texts(browser, "#map .cause") == [str(size - 2)]
    for width, scheme in [(1280, "light"), (1280, "dark"), (390, "light"), (320, "dark")]:
        set_screen(browser, width=width, scheme=scheme)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        assert browser.execute_script(LOWEST_CONTRAST) >= 4.5  # WCAG AA
        colour = browser.execute_script("return getComputedStyle(document.body).backgroundColor")
        assert (int(colour[4:].split(",")[0]) < 128) == (scheme == "dark")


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


def test_the_output_opens_at_its_newest_line(browser, visit):
    snapshot = hung_job(4)
    snapshot.output_tail = "".join(f"step {n}\n" for n in range(500))
    visit(snapshot)
    elements(browser, "#job summary")[-1].click()
    assert shows_its_end(browser, "#job details:last-child pre")


def test_a_phone_shows_the_next_step_at_once_and_the_graph_at_full_size(browser, visit):
    snapshot = hung_job(4)
    verdict = replace(diagnose(snapshot), summary="a long error " * 100, hung_seconds=30_000)
    visit(snapshot, verdict, width=320, height=640)
    [step, *_] = elements(browser, ".advice li")
    assert step.rect["y"] + step.rect["height"] <= 640
    assert min(text.size["height"] for text in elements(browser, "#graph > div > div")) >= 18
    assert texts(browser, ".status") == ["HUNG for 8 h 20 min"]


def test_a_narrow_screen_shows_every_cell_without_scrolling_sideways(browser, visit):
    visit(hung_job(4, text="_" + samples.tensorflow_name(1)))
    for width in (320, 390):
        set_screen(browser, width=width)
        assert browser.execute_script(OUT_OF_SIGHT) == []
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    awaited = "document.querySelector('#operations td + td')"
    label = browser.execute_script(f"return getComputedStyle({awaited}, '::before').content")
    assert label == '"Awaited"'
