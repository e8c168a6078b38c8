"""Masks on photos at their own size, and sketches over photos."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from benchmarks.support.page import (
    KEY,
    SMALL,
    draw,
    drop,
    field,
    generate,
    paint_mask,
    point,
    press,
    reload_when_saved,
    shown,
    start_from,
    turned_by_exif,
)
from benchmarks.support.pictures import noise, pixels, saved, settings_of, shape_and_background
from benchmarks.support.processes import wait_for

GREY = 90, 90, 90


def changed_in(picture):
    """How far each pixel is from the photo's grey."""
    return np.abs(np.asarray(picture.convert("RGB"), dtype=np.int16) - GREY).max(axis=2)


@pytest.mark.parametrize("kind", ["jpeg", "webp"])  # the browser reads the first, and the router the second
def test_a_large_photo_is_painted_on_closely_and_keeps_its_size(page, kind):
    photo = saved(Image.new("RGB", (2000, 2400), GREY), kind, lossless=True, exif=turned_by_exif())
    drop(page, f"phone.{kind}", photo)
    press(page, "Paint a mask")
    expect(page.locator("#editor-size")).to_have_text("2400 × 2000")
    page.mouse.move(*point(page.locator("#canvas"), 0.25, 0.75))
    page.keyboard.press("1")
    expect(page.locator("#editor-zoom")).to_have_text("100%")
    brush = page.locator("#brush").bounding_box()["width"]
    page.mouse.down()
    page.mouse.up()
    press(page, "Done")
    expect(field(page, "Width")).to_have_value("2400")
    reload_when_saved(page)
    expect(field(page, "Width")).to_have_value("2400")

    picture = generate(page, prompt="a star", seed=1, steps=1)
    rows, columns = np.nonzero(changed_in(picture))
    assert picture.size == (2400, 2000)
    assert (columns.mean(), rows.mean()) == pytest.approx((600, 1500), abs=5)
    assert np.ptp(columns) == pytest.approx(brush, abs=3)


def test_an_inverted_mask_with_a_soft_edge_keeps_what_was_painted(page):
    drop(page, "photo.png", saved(Image.new("RGB", (256, 256), GREY)))
    press(page, "Paint a mask")
    field(page, "Thickness").fill("0.25")
    draw(page, (0.5, 0.5))
    press(page, "Invert")
    page.locator("#soft-edge").fill("16")
    preview = shown(page.locator("#canvas")).getchannel("A").resize((256, 256))
    alphas = [preview.getpixel((x, 128)) for x in (128, 168, 200, 255)]
    assert alphas[0] == 0 < alphas[1] < alphas[2] == alphas[3] == 255
    press(page, "Done")
    page.locator("[name=mask_padding]").fill("0")  # so that the router pastes it, and not the stand-in
    picture = generate(page, prompt="a star", seed=1)
    row = changed_in(picture)[128]
    assert row[128] == row[158] == 0 < row[168] < row[200] == row[255]
    assert settings_of(picture)["mask_blur"] == 16


def test_a_mask_says_that_it_moved_change(page):
    start_from(page)
    field(page, "Change").fill("3")
    paint_mask(page, (0.5, 0.5))
    expect(page.locator("#strength-note")).to_contain_text("Change is now 1.00")
    press(page, "Back to 0.38")
    assert settings_of(generate(page, prompt="a star"))["strength"] == 0.375
    expect(page.locator("#strength-note")).to_be_hidden()


def test_the_demo_model_draws_a_phones_photo_at_a_size_that_it_knows(demo):
    drop(demo, "phone.jpg", saved(Image.new("RGB", (750, 1000), GREY), "jpeg"))
    field(demo, "Change").fill("8")
    picture = generate(demo, prompt="a red circle on a blue background", seed=1)
    assert (picture.size, shape_and_background(picture)) == ((221, 295), ("red", "blue"))
    paint_mask(demo, (0.5, 0.5))
    picture = generate(demo, steps=1)
    assert (picture.size, "mask_padding" in settings_of(picture)) == ((750, 1000), True)


def test_a_sketch_over_a_photo_begins_with_its_edges(page):
    photo = Image.new("RGB", (128, 128), GREY)
    ImageDraw.Draw(photo).rectangle((32, 32, 96, 96), "white")
    drop(page, "photo.png", saved(photo), on="#control-field")
    preview = page.locator("#control canvas")
    edges = pixels(shown(preview))[..., 0] > 128
    press(page, "Sketch over it")
    expect(page.locator("#backdrop")).to_have_js_property("naturalWidth", 128)
    draw(page, (0.1, 0.9), (0.9, 0.9))
    field(page, "Eraser").check()
    field(page, "Thickness").fill("0.2")
    draw(page, (0.1, 0.25), (0.9, 0.25))
    press(page, "Done")
    assert settings_of(generate(page, prompt="a star"))["control_preprocess"] == "none"
    page.reload()
    expect(preview).to_have_attribute("width", "128")
    lines = pixels(shown(preview))[..., 0] > 128
    assert edges[28:36].any()
    assert not lines[28:36].any()
    assert (lines[50:110] == edges[50:110]).all()
    assert lines[115, 20:108].all()


HOLD_NEXT_BITMAP = """() => {
  const decode = createImageBitmap;
  window.createImageBitmap = async (file) => {
    window.createImageBitmap = decode;
    const bitmap = await decode(file);
    await new Promise((release) => Object.assign(window, { release }));
    return bitmap;
  };
}"""


def test_a_slow_preview_of_the_control_picture_does_not_replace_a_later_one(page):
    drop(page, "photo.png", saved(noise(128, 128)), on="#control-field")
    preview = page.locator("#control canvas")
    expect(preview).to_have_attribute("width", "128")
    page.evaluate(HOLD_NEXT_BITMAP)
    field(page, "Width").fill("256")
    wait_for(lambda: page.evaluate("Boolean(window.release)"))
    field(page, "Width").fill("192")
    expect(preview).to_have_attribute("width", "192")
    page.evaluate("release(); new Promise(requestAnimationFrame)")
    assert preview.get_attribute("width") == "192"


def test_a_sketch_shows_the_picture_to_start_from_and_sends_only_its_lines(page):
    start_from(page)
    page.get_by_text("Control picture").click()
    press(page, "Sketch")
    expect(page.locator("#backdrop")).to_have_js_property("naturalWidth", 96)
    draw(page, (0.1, 0.1), (0.9, 0.1))
    press(page, "Done")
    assert shown(page.locator("#control canvas")).convert("L").getbbox()[3] < 10


def test_depth_is_offered_only_with_a_depth_model(page, stand_in):
    drop(page, "photo.png", saved(noise()), on="#control-field")
    expect(field(page, "Edges")).to_be_checked()
    expect(field(page, "Depth")).to_be_hidden()
    workers = page.request.get(
        f"{stand_in.url}/v1/workers", headers={"authorization": f"Bearer {KEY}"}
    ).json()
    workers["data"][0]["model"]["depth_model"] = "demo"
    page.route("**/v1/workers", lambda route: route.fulfill(json=workers))
    page.reload()
    field(page, "Depth").check()
    page.reload()
    expect(field(page, "Depth")).to_be_checked()
    field(page, "Prompt").fill("a star")
    press(page, "Generate")
    expect(page.get_by_role("alert")).to_contain_text("--depth-model")  # which the stand-in lacks


def test_a_removed_control_picture_takes_its_wrong_values_with_it(page):
    drop(page, "photo.png", saved(noise()), on="#control-field")
    field(page, "From").fill("5")
    press(page, "Remove the control picture")
    assert "control_start" not in settings_of(generate(page, prompt="a star", **SMALL))
