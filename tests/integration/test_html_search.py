"""The HTML report's search and keys, in a real browser."""

from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests import page
from tests.page import elements, press, search, search_text, shown_ranks, texts
from tests.unit import report_samples as samples
from tests.unit.report_samples import hung_job

browser, visit = page.browser, page.visit  # fixtures


def test_the_map_and_the_search_work_by_keyboard(browser, visit):
    visit(hung_job(4))
    for _ in range(10):
        if browser.switch_to.active_element.get_attribute("id") != "map":
            press(browser, Keys.TAB)
    assert texts(browser, "#readout") == ["Rank 2 on node1: Cause"]
    press(browser, Keys.ARROW_UP, Keys.ARROW_RIGHT)
    assert texts(browser, "#readout") == ["Rank 1 on node0: Waiting"]
    press(browser, Keys.ENTER)
    assert shown_ranks(browser) == ["0-1,3"]
    press(browser, Keys.ESCAPE, Keys.TAB, "/", "3.WEIGHT")
    assert texts(browser, "#operations tbody tr:not([hidden]) th") == ["allreduce.3.weight"]
    assert texts(browser, "#matches") == ["2 of 6 rows"]


def test_the_search_finds_what_is_copied_from_the_card_and_a_hosts_ranks(browser, visit):
    visit(hung_job(4))
    copied = [line.text for line in elements(browser, ".finding .facts li, h1")]
    assert len(copied) > 5
    for text in [*copied, "4002"]:
        search(browser, " ".join(text.split()))
        assert "2" in shown_ranks(browser), text
    search(browser, "node1")
    assert texts(browser, "#matches")[0].startswith("node1 has ranks 2-3 · ")
    assert texts(browser, "#map .found") == ["2", "3"]
    search(browser, "in no part of the page")
    assert texts(browser, "#matches, #map .found") == ["0 of 6 rows"]


def test_the_maps_keys_work_after_going_back(browser, visit):
    visit(hung_job(4))
    search(browser, "weight")
    browser.find_element("link text", "Stacks").click()
    browser.execute_script("document.getElementById('map').focus()")
    browser.back()
    WebDriverWait(browser, 60, 0.05).until(lambda _: not texts(browser, "#map .chosen"))
    browser.execute_script("document.getElementById('map').focus()")
    press(browser, Keys.ARROW_RIGHT)
    assert texts(browser, "#map .chosen") == ["3"] and browser.get_log("browser") == []


def test_the_search_finds_hosts_paths_errors_and_every_operation(browser, visit):
    snapshot = samples.crashed_job()
    snapshot.reports[3].identity.host = "node7"
    snapshot.reports[1].identity.host = "node5"
    snapshot.reports[2].ending.message += "." * 300 + "checksum"
    visit(snapshot)
    wanted = {"node7": "0-1,3", "/job/data": "2", "valueerror": "2", "checksum": "2"}
    for text, ranks in {**wanted, "allreduce.3": "0-1,3"}.items():
        search(browser, text)  # which also shows that / selects the text before
        assert (search_text(browser), shown_ranks(browser)) == (text, [ranks])
    search(browser, "3")
    assert texts(browser, "#matches") == ["Rank 3 is on node7 · 5 of 6 rows"]
    assert texts(browser, "#map .chosen") == ["3"]


def test_going_back_keeps_the_search_and_the_table_in_step(browser, visit):
    def wait_until_in_step(text, ranks):
        WebDriverWait(browser, 60, 0.05).until(
            lambda _: (search_text(browser), shown_ranks(browser)) == (text, ranks)
        )

    visit(hung_job(4))
    search(browser, "2")
    browser.find_element("link text", "Stacks").click()
    search(browser, "0")
    wait_until_in_step("0", ["0-1,3"])
    browser.back()
    wait_until_in_step("2", ["2"])
    browser.get("about:blank")
    browser.back()
    wait_until_in_step("2", ["2"])
    browser.refresh()
    wait_until_in_step("2", ["2"])
