"""page.py PAGE ANSWER [FOLDER]: uses a page in Chromium, and holds it to the JSON of `why`.

It prints all text that a reader can get to see. Screenshots go to FOLDER.
"""

import json
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

path, answer = Path(sys.argv[1]).resolve(), json.loads(Path(sys.argv[2]).read_text())
shots = Path(sys.argv[3]) if len(sys.argv) > 3 else None
complaints, seen = [], set()


def open_page(browser, **options):
    page = browser.new_context(offline=True, **options).new_page()
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("dialog", lambda dialog: complaints.append(dialog.message))
    page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
    page.goto(path.as_uri())
    return page


def shoot(page, name):
    if shots:
        page.screenshot(path=shots / f"{path.stem}-{name}.png", full_page=True)


def shown(page):
    """The time that the lanes show."""
    return page.locator("output").inner_text()


def findings_show_their_stalls(page):
    cards = page.locator(".finding")
    assert cards.count() == len(answer["findings"])
    for rank, finding in reversed(list(enumerate(answer["findings"]))):
        card = cards.nth(rank)
        assert all(line in card.inner_text() for line in [finding["cause"], finding["cure"], *finding["evidence"]])
        card.click()
        assert page.locator("#topic-choice [aria-pressed=true]").inner_text() == f"Finding {rank + 1}"
        assert page.locator(".heat.chosen rect").count() > 0
        begins = f"{finding['worst_at_ns'] / 1e9:.7f}"[:-2]
        assert page.locator(".scene h3").inner_text().startswith(finding["vm"])
        assert f"at {begins}" in page.locator(".scene p").inner_text(), (begins, page.locator(".scene").inner_text())


def every_scene_is_drawn(page):
    for number, topic in enumerate(page.locator("#topic-choice button").all()):
        topic.click()
        shoot(page, f"topic-{number}")
        for stall in page.locator("#stall-choice button").all():
            stall.click()
            assert page.locator(".lanes rect").count() > 1
            assert page.locator(".lanes .arrow").count() == page.locator(".chain li").count()
            seen.update(page.locator("body").inner_text().splitlines() + page.locator(".lanes text").all_text_contents())
    assert page.locator("img, iframe, a").count() == 0


def lanes_zoom_pan_and_tell(page):
    lanes = page.locator(".lanes")
    lanes.scroll_into_view_if_needed()
    box, ranges = lanes.bounding_box(), [shown(page)]
    x, y = box["x"] + box["width"] / 2, box["y"] + 70

    def drag():
        page.mouse.down()
        page.mouse.move(x + 90, y, steps=3)
        page.mouse.up()

    page.mouse.move(x, y)
    for act in [lambda: page.mouse.wheel(0, -100), drag, page.get_by_label("Zoom in").click, lambda: lanes.press("ArrowRight")]:
        act()
        page.wait_for_function("old => document.querySelector('output').textContent != old", arg=ranges[-1])
        ranges.append(shown(page))
    lengths = [text.split(" from ")[0] for text in ranges]
    assert lengths[0] != lengths[1] == lengths[2] != lengths[3] == lengths[4], ranges
    page.get_by_label("Show all").click()
    assert shown(page) == ranges[0]

    for chart in [".lanes", ".heat", "#vcpus .strip", ".histogram"]:
        bar = max(page.locator(f"{chart} rect").all()[:60], key=lambda bar: bar.bounding_box()["width"])
        bar.hover(force=True)
        assert any(unit in page.locator("#tip").inner_text() for unit in [" s", " ms", " µs", " ns"]), chart
        page.mouse.move(0, 0)
        assert page.locator("#tip").is_hidden()


def is_dark(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128")


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-background-networking"])
    page = open_page(browser, viewport={"width": 1150, "height": 900})
    shoot(page, "light")
    assert page.locator("#vcpus .strip").count() == sum(vm["vcpus"] for vm in answer["vms"])
    findings_show_their_stalls(page)
    every_scene_is_drawn(page)
    lanes_zoom_pan_and_tell(page)
    assert not is_dark(page)

    page = open_page(browser, viewport={"width": 360, "height": 740}, color_scheme="dark", is_mobile=True, has_touch=True)
    assert is_dark(page) and page.evaluate("document.documentElement.scrollWidth") <= 360
    shoot(page, "phone")
    page.locator("#vcpus rect").first.tap(force=True)
    assert page.locator("#tip").is_visible()
    page.emulate_media(media="print")
    assert not is_dark(page) and page.locator(".tools").is_hidden() and page.locator(".lanes").is_visible()
    assert page.pdf(path=shots and shots / f"{path.stem}.pdf").startswith(b"%PDF")

    page = open_page(browser, java_script_enabled=False)
    assert page.locator("noscript li").count() == len(answer["findings"])

assert not complaints, complaints
print("\n".join(sorted(seen)))
