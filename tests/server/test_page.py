"""The web page, in headless Chromium."""

import shutil

import pytest
from annotated_scenes import draw
from playwright.sync_api import expect, sync_playwright
from serving import TOKEN, files_under, zipped

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = "<img src=x onerror=alert(1)>"
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")


@pytest.fixture
def page(server):
    with sync_playwright() as driver:
        page, faults = driver.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.on("pageerror", faults.append)
        page.on("request", lambda call: call.url.startswith((server.url, "blob:", "data:")) or faults.append(call.url))
        page.goto(server.url)
        page.fill("#token", "wrong")
        page.click("text=Connect")
        expect(page.locator("#message")).to_contain_text("token")
        page.fill("#token", TOKEN)
        page.click("text=Connect")
        yield page
        assert not faults


def test_upload_watch_compare_download_and_delete(page, served, scenes, tmp_path):
    (tmp_path / "photos.zip").write_bytes(zipped(files_under(scenes / "val", "val/")))
    (tmp_path / "t.csv").write_text((scenes / "val.csv").read_text() + f"{MARKUP}.png,<b>bold</b>\n")
    page.set_input_files("#files", [tmp_path / "photos.zip", tmp_path / "t.csv"])
    page.fill("#name", MARKUP)
    page.fill("#settings", "train.stepz=30")
    page.click("#start")
    expect(page.locator("#message")).to_contain_text("did you mean train.steps")
    page.fill("#settings", "train.steps=30\ntrain.log_every=5")
    page.click("#start")
    expect(page.locator("#message")).to_contain_text(f"Skipped {MARKUP}.png", timeout=30_000)
    row = page.locator("#jobs tr", has_text=MARKUP)
    expect(row).to_contain_text("finished", timeout=120_000)
    page.locator("#jobs tr", has_text=served["pretrain"][0]).get_by_role("checkbox").check()
    expect(page.locator("#legend")).to_contain_text("train.csv")
    assert page.locator("svg[aria-label='val/mean_recall'] circle").count() >= 2
    assert page.locator("img").count() == 0
    page.select_option("#model", label=MARKUP)
    with page.expect_download() as download:
        page.click("#download")
    assert download.value.path().stat().st_size > 10_000
    page.on("dialog", lambda dialog: dialog.accept())
    row.get_by_text("Delete").click()
    expect(row).to_have_count(0)


def test_trying_each_kind_of_model(page, server, served, tmp_path):
    draw(tmp_path, 1, 5)
    page.set_input_files("#picture", tmp_path / "000.png")
    drawings = set()
    for kind, words, shown in [
        ("pretrain", "<i>white</i>, grey", "<i>white</i>"),
        ("captions", "", " at the "),
        ("segmentation", "", "pixels"),
        ("detection", "", " 0."),
    ]:
        page.select_option("#model", served[kind][0])
        page.fill("#words", words)
        page.click("#predict")
        expect(page.locator("#answers")).to_contain_text(shown, timeout=60_000)
        drawings.add(page.evaluate("document.getElementById('drawing').toDataURL()"))
    assert len(drawings) == 3  # bare, with a mask, and with boxes
    page.select_option("#model", served["pretrain"][0])
    page.fill("#words", "a red circle")
    page.click("#search")
    expect(page.locator("#matches img")).to_have_count(10, timeout=60_000)
    page.goto(f"{server.url}/docs")
    expect(page.locator("#reference")).to_contain_text("POST /api/jobs/{job}/embed")
