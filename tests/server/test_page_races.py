"""The page when files change, uploads expire, or the user is quicker than the server."""

import os

import pytest
from browser import choose_files, drop_files, expect_read, go, holding, press, region
from playwright.sync_api import expect
from serving import TOKEN, wait_until

import queuepretrain as qp


def test_the_job_gets_the_files_as_they_are_now(page, server, scenes, tmp_path):
    table, lines = tmp_path / "t.csv", (scenes / "val.csv").read_text().splitlines()
    sent = []
    page.on("request", lambda call: call.method == "PUT" and sent.append(call.url.rpartition("/")[2]))

    def save(rows, header=lines[0]):
        table.write_text("\n".join([header, *lines[1 : rows + 1], "val/00059.png,"]))
        os.utime(table, (rows, rows))  # a browser may tell times apart only by whole seconds

    save(10, "image,words")
    go(page, "new")
    drop_files(page, table, scenes / "val")
    expect_read(page, "t.csv has no text column")
    expect(page.get_by_role("button", name="Start training")).to_have_count(0)  # not on its pictures alone
    assert "--" not in region(page, "What was read").get_by_role("alert").inner_text()

    save(11)
    with holding(page, "**/t.csv"):
        choose_files(page, table)
    expect(page.get_by_label("Sending t.csv")).to_be_visible()
    save(12)  # during the upload
    choose_files(page, table)
    expect_read(page, "Pairs to train on12")
    assert sorted(sent) == ["t.csv", "t.csv", "t.csv", "val.0.files.tar"]

    save(13)  # and not chosen again
    press(page, "Start training")
    expect(region(page, "Your data").get_by_role("alert")).to_contain_text("t.csv has changed on your disk")
    drop_files(page, table)
    expect_read(page, "Pairs to train on13")
    save(14)  # a file that was dropped is sent again unasked
    press(page, "Start training")
    expect_read(page, "Pairs to train on14")

    upload = server.api.get("/uploads").json()[0]["upload"]
    server.api.delete(f"/uploads/{upload}")  # as a day's wait does
    press(page, "Start training")
    expect(page.locator(".heading")).to_contain_text("14 samples")
    expect(region(page, "About its data")).to_contain_text("Left out 1 row with an empty caption")
    server.api.delete(f"/jobs/{page.url.rpartition('/')[2]}")
    expect(page.locator("h1")).to_have_text("No such job")


def test_a_download_keeps_its_own_jobs_name(page, server, served):
    job, _ = served["detection"]
    go(page, "jobs", job, "download")
    expect(page.get_by_role("listitem", name="timm")).to_contain_text("without the trained head")
    with holding(page, "**/model?to=model") as held:
        press(page.get_by_role("listitem", name="model", exact=True), "Download")
    go(page, "jobs", served["pretrain"][0], "download")
    expect(page.get_by_role("listitem", name="open_clip")).to_be_visible()
    with page.expect_download() as download:
        held[0].continue_()
    assert download.value.suggested_filename == f"{server.job(job)['number']}-coco-json-model.zip"


@pytest.fixture
def queued(server, served, scenes):
    """A job that starts from a finished one, and waits behind another."""
    blocker = qp.submit(server.url, scenes / "val.csv", token=TOKEN, train={"steps": 10**5})["job"]
    job = qp.submit(server.url, scenes / "val.csv", token=TOKEN, init=served["pretrain"][0])["job"]
    yield job
    for one in (job, blocker):
        server.api.delete(f"/jobs/{one}")


def test_a_double_click_cancels_once_and_deleting_its_start_warns(page, server, served, queued):
    start, retries, asked = served["pretrain"][0], [], []
    page.on("request", lambda call: call.url.endswith("/retry") and retries.append(call))
    page.reload()
    go(page, "jobs", start)
    press(page, "Delete")
    expect(page.get_by_role("alert")).to_contain_text("needs this job's model")
    press(page, "Close")
    expect(page.get_by_role("alert")).to_have_count(0)

    go(page, "jobs", queued)
    expect(page.locator(".heading")).to_contain_text("queued")
    press(page, "Cancel")
    resume = page.get_by_role("button", name="Resume")
    expect(resume).to_be_focused()
    page.mouse.down(click_count=2)  # the second half, after the server has answered the first
    page.mouse.up(click_count=2)
    page.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    go(page, "jobs", start)
    expect(page.locator(".heading")).to_contain_text(start)
    press(page, "Delete")
    assert f"#{server.job(queued)['number']} val.csv can then never be resumed" in asked[0]
    assert (server.job(queued)["state"], retries) == ("cancelled", [])

    go(page, "jobs", queued)
    page.wait_for_timeout(600)
    resume.click()
    wait_until(lambda: server.job(queued)["state"] == "queued")
