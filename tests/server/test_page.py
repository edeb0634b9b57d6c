"""The web page in headless Chromium: the whole flow, with its layout checked at every stage."""

import re
import shutil
import zipfile

from annotated_scenes import draw, write_coco
from browser import check_layout, choose_files, expect_read, go, press, region
from PIL import Image
from playwright.sync_api import expect
from serving import TOKEN, files_under, zipped

MARKUP = "<img src=x onerror=alert(1)>"


def test_from_files_to_a_model(page, server, served, scenes, tmp_path):
    header, *rows = (scenes / "val.csv").read_text().splitlines()
    rows = [row.split(",")[0] + "," if number % 2 else row for number, row in enumerate(rows)]
    (tmp_path / "t.csv").write_text("\n".join([header, *rows, f"{MARKUP}.png,<b>bold</b>"]))
    (tmp_path / "photos.zip").write_bytes(zipped(files_under(scenes / "val", "val/")))
    go(page, "new")
    check_layout(page, "new")

    choose_files(page, tmp_path / "t.csv")
    expect_read(page, "The data names 31 images, and the upload has none of them")
    assert "max_skipped" not in page.inner_text("main")
    check_layout(page, "refused")
    choose_files(page, tmp_path / "photos.zip")
    expect_read(page, "Left out 30 rows with an empty caption")
    expect_read(page, f"{MARKUP}.png: no such file")
    expect(region(page, "What was read").locator("figure", has_text=" at the ")).to_have_count(8)

    page.get_by_role("radio", name="Teach a small model").check()
    page.get_by_role("combobox", name="Teacher").select_option(served["captions"][0])
    page.get_by_label("Start from").select_option(served["pretrain"][0])
    page.get_by_label("Name", exact=True).fill(MARKUP)
    page.get_by_text("More settings").click()
    page.get_by_label("Settings").fill("train.stepz=30")
    expect(page.get_by_role("alert")).to_contain_text("did you mean train.steps")
    page.get_by_label("Settings").fill("train.steps=30\ntrain.log_every=5\ndata.holdout=0.3")
    expect(page.locator(".estimate")).to_contain_text(re.compile(r"About \d+ \w+ for 30 steps"))
    check_layout(page, "plan")
    press(page, "Start training")

    expect(page.locator("h1")).to_contain_text(MARKUP)
    job = page.url.rpartition("/")[2]
    expect(region(page, "About its data")).to_contain_text("Left out 1 unreadable image.")
    page.get_by_role("link", name="Log", exact=True).click()
    check_layout(page, "running")
    expect(page.locator(".heading")).to_contain_text("finished")
    expect(page.get_by_role("log")).to_contain_text(re.compile(r"images with no caption.*training 30 steps", re.S))
    expect(page.get_by_role("link", name="Log", exact=True)).to_be_focused()  # through every update
    check_layout(page, "log")

    scores = server.api.get(f"/jobs/{job}/evaluation").json()
    assert abs(scores["after"] - server.job(job)["metrics"]["mean_recall"]) < 1e-6
    for tab, shown in {
        "overview": re.compile(rf"Before{scores['before']:.1f}%#\d+ train.csv.After{scores['after']:.1f}%"),
        "data": "Pictures held out for scoring",
        "settings": "image.options.depth",
        "report": "Save the report",
        "download": "For timmHolds only the image encoder",
    }.items():
        go(page, "jobs", job, tab)
        expect(page.locator("main")).to_contain_text(shown)
        assert str(scenes.parent) not in page.content()
        if tab == "report":
            expect(page.frame_locator("iframe").locator("body")).to_contain_text("95% interval")
        check_layout(page, tab)
    with page.expect_download() as download:
        press(page.get_by_role("listitem", name="model", exact=True), "Download")
    assert "model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()

    go(page, "jobs")
    first = f"#{server.job(served['pretrain'][0])['number']} train.csv"
    own_colour = page.get_by_label("Legend").locator(".swatch").get_attribute("style")
    page.get_by_label(f"Compare {first}").check()
    expect(page.get_by_label("Legend")).to_contain_text(first)
    assert page.get_by_label("Legend").locator(".swatch").first.get_attribute("style") == own_colour
    expect(page.get_by_role("img", name="Training loss").locator("polyline")).to_have_count(2)
    assert page.locator("img").count() == 0
    check_layout(page, "jobs")

    go(page, "jobs", job)
    press(page, "Train again")
    expect_read(page, "Left out 30 rows with an empty caption")
    expect(page.get_by_role("combobox", name="Teacher")).to_have_value(served["captions"][0])
    expect(page.get_by_label("Settings")).to_have_value(re.compile("train.steps=30"))
    press(page, "Start over")
    go(page, "jobs", job)
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect(page.locator("h1")).to_have_text("Jobs")
    expect(page.locator("main")).not_to_contain_text(MARKUP)


def test_a_folder_of_boxes_starts_from_the_newest_pretraining_job(page, server, served, tmp_path):
    folder = write_coco(tmp_path / ("箱" * 40), 30).parent  # its paths do not fit a plain tar header
    page.route("**/api/jobs", lambda route: route.fulfill(json=[]))  # the server is empty at first
    page.reload()
    go(page, "new")
    page.get_by_label("Choose a folder").set_input_files(folder)
    expect_read(page, "Classes3")
    expect(page.get_by_role("radio", name="Find objects")).to_be_checked()
    expect(page.get_by_label("Start from")).to_have_value("random")
    assert region(page, "What was read").locator(".box").count() >= 8

    page.unroute("**/api/jobs")
    newest = next(job for job in server.api.get("/jobs").json() if job["model"] and job["preset"])  # not a detector
    expect(page.get_by_label("Start from")).to_have_value(newest["id"])
    expect(page.locator(".estimate")).to_contain_text("for 150 steps")
    check_layout(page, "boxes")
    page.get_by_role("radio", name="Segment pictures").check()
    expect(region(page, "What was read").locator(".mask")).to_have_count(8)
    check_layout(page, "masks")

    page.reload()  # which abandons the upload
    left = region(page, "Unused uploads").get_by_role("listitem").filter(has_text="箱")
    press(left, "Use")
    expect_read(page, "Classes3")
    page.reload()
    press(left, "Delete")
    expect(left).to_have_count(0)
    assert "箱" not in server.api.get("/uploads").text


def test_each_model_has_the_tools_that_fit_it(page, server, served, scenes, tmp_path):
    draw(tmp_path, 1, 5)
    Image.open(tmp_path / "000.png").save(tmp_path / "scan.tiff")
    Image.open(tmp_path / "000.png").resize((300, 900)).save(tmp_path / "upright.jpg")
    shutil.copy(scenes / "train/00005.png", tmp_path / "five.png")
    result, picker = region(page, "Result"), page.get_by_label("Choose a picture")

    def open_tools(kind):
        go(page, "jobs", served[kind][0], "try")
        expect(page.locator(".heading")).to_contain_text(served[kind][0])
        expect(result).to_have_count(0)  # another model's is never shown

    open_tools("pretrain")
    expect(page.locator(".tools label")).to_have_text(["Search by words", "Search by picture", "Label a picture"])
    page.get_by_label("Words to search for").fill("a red circle")
    page.keyboard.press("Enter")
    expect(result.locator(".match")).to_have_count(12)
    expect(result.locator("h2")).to_have_text(re.compile(r"#\d+ train.csv on “a red circle”"))
    check_layout(page, "search")
    page.get_by_label("Search by picture").check()
    picker.set_input_files(tmp_path / "five.png")
    expect(result.locator(".match").first).to_have_text("1.00 00005.png")

    page.get_by_role("radio", name="Label a picture").check()
    picker.set_input_files(tmp_path / "upright.jpg")
    page.get_by_label("Labels, with commas").fill("<i>white</i>, grey")
    page.keyboard.press("Enter")
    expect(result.locator(".bars")).to_contain_text("<i>white</i>")
    check_layout(page, "labels")
    page.get_by_label("Labels, with commas").fill("a single phrase")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("at least two labels")
    expect(result).to_have_count(0)

    open_tools("captions")
    picker.set_input_files(tmp_path / "five.png")
    expect(result).to_contain_text(" at the ")
    picker.set_input_files(scenes / "val.csv")
    expect(page.get_by_role("alert")).to_contain_text("val.csv: not a readable image")
    expect(result).to_have_count(0)

    open_tools("segmentation")
    expect(page.get_by_role("textbox")).to_have_count(0)
    picker.set_input_files(tmp_path / "000.png")
    expect(result.locator(".mask")).to_be_visible()
    check_layout(page, "segments")

    open_tools("detection")
    picker.set_input_files(tmp_path / "scan.tiff")
    files = {"images": (tmp_path / "scan.tiff").read_bytes()}
    (answer,) = server.api.post(f"/jobs/{served['detection'][0]}/predict", files=files, data={"min_score": 0.1}).json()
    page.get_by_label("Lowest score shown").fill("0.1")
    found = [f"{box['label']} {box['score']:.2f}" for box in reversed(answer["objects"])]
    expect(result.locator(".box")).to_have_text(found)
    assert found and result.locator("img").evaluate("(image) => image.naturalWidth") == 96
    check_layout(page, "detections")
    page.get_by_label("Lowest score shown").fill("0.95")
    expect(result.locator(".box")).to_have_count(sum(box["score"] >= 0.95 for box in answer["objects"]))
    colours = page.evaluate("import('./shared/parts.js').then(({ colour }) => [...Array(255).keys()].map(colour))")
    assert len(set(colours)) == 255


def test_signing_in_again_and_the_api_page(page, server):
    page.evaluate("sessionStorage.setItem('token', 'an earlier token')")
    go(page, "new")
    expect(page.get_by_role("alert")).to_contain_text("does not accept that token")
    check_layout(page, "sign-in")
    page.get_by_label("Token").fill(TOKEN)
    press(page, "Sign in")
    expect(page.locator("h1")).to_have_text("New job")

    page.get_by_role("link", name="API").click()
    search = region(page, "POST /api/jobs/{job}/predict")
    expect(search.locator("pre")).to_contain_text('-F "images=@cat.jpg" -F "labels=cat"')
    expect(search.get_by_role("listitem").filter(has_text="required").locator("> code")).to_have_text(["job", "images"])
    expect(search).to_contain_text("Reply: 200, JSON, list of object")
    expect(search).to_contain_text("segments list of object")
    check_layout(page, "api")
