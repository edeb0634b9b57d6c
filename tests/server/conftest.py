import pytest
from browser import CHROMIUM
from playwright.sync_api import expect, sync_playwright
from serving import TOKEN


@pytest.fixture(scope="module")
def chromium():
    if not CHROMIUM:
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=120_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def page(chromium, server):
    """Signed in. It must raise no error, and fetch nothing from elsewhere."""
    page, faults = chromium.new_page(reduced_motion="reduce"), []
    page.on("pageerror", faults.append)
    page.on("request", lambda call: call.url.startswith((server.url, "blob:", "data:")) or faults.append(call.url))
    page.goto(server.url)
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    yield page
    page.close()
    assert not faults
