"""The server's page as a user drives it, and a check of its layout at each width and in both colour schemes.

With QUEUEPRETRAIN_SCREENSHOTS naming a folder, every layout that is checked is also saved there.
"""

import itertools
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect
from serving import wait_until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
WIDTHS, SCHEMES = (390, 1024, 1440), ("light", "dark")

FIND_FAULTS = """() => {
  const faults = [], pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true }), known = new Map();
  function lightness(colour) {
    if (!known.has(colour)) {
      pen.fillStyle = colour;
      pen.fillRect(0, 0, 1, 1);
      const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((part) => (part / 255) ** 2.2);
      known.set(colour, 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05);
    }
    return known.get(colour);
  }
  function behind(node) {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  }
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  for (const node of document.querySelectorAll("body *")) {
    const words = [...node.childNodes].filter((child) => child.nodeType === 3).map((child) => child.data).join("");
    if (!words.trim() || !node.checkVisibility() || node.closest("svg, option")) continue;
    const { width, height, right } = node.getBoundingClientRect(), style = getComputedStyle(node);
    const [ink, paper] = [lightness(style.color), lightness(behind(node))];
    if (Math.max(ink / paper, paper / ink) < 4.5) faults.push(`faint: ${words}`);
    if (width < 90 && height > 3.5 * parseFloat(style.fontSize)) faults.push(`squeezed: ${words}`);
    if (node.clientWidth && node.scrollWidth > node.clientWidth + 1) faults.push(`spills over: ${words}`);
    if (right > innerWidth + 1 && !node.closest(".picture")) faults.push(`cut off: ${words}`);
    if (["fixed", "sticky"].includes(style.position)) faults.push(`covers the page: ${words}`);
    if (/undefined|NaN|\\[object/.test(words)) faults.push(`a value is missing: ${words}`);
  }
  return faults;
}"""


def check_layout(page, name):
    for width, scheme in itertools.product(WIDTHS, SCHEMES):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
        if folder := os.environ.get("QUEUEPRETRAIN_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}-{scheme}.png"), full_page=True)
        assert page.evaluate(FIND_FAULTS) == [], (name, width, scheme)


def go(page, *place):
    page.evaluate("(hash) => { location.hash = hash }", "#/" + "/".join(place))


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def choose_files(page, *paths):
    page.get_by_label("Choose files").set_input_files(paths)


def drop_files(page, *paths):
    """As from the desktop, which gives the page files that it can open again."""
    zone, session = page.locator(".drop"), page.context.new_cdp_session(page)
    zone.scroll_into_view_if_needed()
    place = zone.bounding_box()
    event = {"x": place["x"] + 9, "y": place["y"] + 9}
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", event | {"type": kind, "data": data})


@contextmanager
def holding(page, pattern):
    """Leaves the block's next such request unanswered, and waits for it: the page may show it before making it."""
    held = []

    def has_come():
        page.wait_for_timeout(1)  # Playwright calls handlers only while it is waited on
        return held

    page.route(pattern, lambda route: held.append(route), times=1)
    yield held
    wait_until(has_come)


def expect_read(page, words):
    expect(region(page, "What was read")).to_contain_text(words)
    expect(region(page, "What was read").get_by_role("status")).to_have_count(0)
