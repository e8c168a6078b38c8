"""What the browser keeps: across tabs, across releases, in bulk, and when it is full."""

import hashlib
import json

import pytest
from PIL.PngImagePlugin import PngInfo
from playwright.sync_api import expect

from benchmarks.support.page import (
    KEY,
    SMALL,
    download,
    drop,
    field,
    fill,
    fill_gallery,
    generate,
    press,
    run_copied,
    start_from,
    tiles,
    warns_before_leaving,
)
from benchmarks.support.pictures import noise, opened, pixels, saved, settings_of

# The names and records of the page of commit 086fd13. Users have these in their browsers: never change them.
STORE_AS_RELEASED = """async ({ preferences, request, files }) => {
    for (const [name, value] of Object.entries(preferences)) {
        localStorage.setItem(`zimage.v1.${name}`, JSON.stringify(value));
    }
    const [plain, edit, photo] = files.map((each) => new Blob([new Uint8Array(each)], { type: "image/png" }));
    const strokes = [{ erases: false, size: 0.14, points: [[0.25, 0.25]] }];
    const source = { file: photo, size: [96, 64], strokes };
    const opening = indexedDB.open("zimage", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("pictures", { keyPath: "id" });
    await new Promise((resolve) => (opening.onsuccess = resolve));
    const transaction = opening.result.transaction("pictures", "readwrite");
    const put = (record) => transaction.objectStore("pictures").put({ warnings: [], seconds: 1, ...record });
    put({ id: 1700000000000.5, file: plain, request: { ...request, prompt: "a star" }, source: null });
    put({ id: 1700000000001.5, file: edit, request: { ...request, strength: 1 }, source });
    await new Promise((resolve) => (transaction.oncomplete = resolve));
}"""


def test_two_tabs_agree(page):
    other = page.context.new_page()
    other.goto(page.url)
    generate(page, prompt="a star", pictures=2, **SMALL)
    expect(tiles(other)).to_have_count(2)
    press(other, "Delete")
    expect(tiles(page)).to_have_count(1)
    press(other, "Undo")
    expect(tiles(page)).to_have_count(2)
    press(page, "Light or dark")
    expect(other.locator("body")).to_have_css("background-color", "rgb(15, 15, 20)")
    press(page, "中文")
    expect(other.locator("#health")).to_have_text("1/1 就绪")
    for part in (".fields", ".launch", "#history h2"):
        assert other.locator(part).text_content() == page.locator(part).text_content()


def released_png(settings):
    """As commit 086fd13 wrote it: one iTXt chunk, before the pixels."""
    (chunks := PngInfo()).add_itxt("zimage", json.dumps(settings, separators=(",", ":")))
    return saved(noise(), pnginfo=chunks)


def test_what_the_released_page_stored_opens_whole(visit, stand_in, tmp_path):
    ink = hashlib.sha256((stand_in.loras / "ink.safetensors").read_bytes()).hexdigest()
    typed = {"prompt": "a heart", "negative_prompt": "blue", "num_inference_steps": 4, "guidance_scale": 2}
    resolved = typed | {"size": "96x64", "seed": 2**63 - 1, "lora": [{"name": f"ink@{ink}", "scale": 0.5}]}
    plain, edit = resolved | {"prompt": "a star"}, resolved | {"strength": 1}
    draft = typed | {"seed": str(2**63 - 1), "size": "original", "lora": [{"name": "ink", "scale": 0.5}]}
    stored = {
        "preferences": {"key": KEY, "language": "zh", "theme": "dark", "draft": draft | {"strength": 1}},
        "request": draft | {"size": "96x64"},
        "files": [list(file) for file in (released_png(plain), released_png(edit), saved(noise()))],
    }
    page = visit(stand_in, key=None)
    page.evaluate(STORE_AS_RELEASED, stored)
    page.reload()
    expect(page.locator("#health")).to_have_text("1/1 就绪")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 15, 20)")
    press(page, "EN")
    labels = ("Prompt", "Negative prompt", "Seed", "Steps", "Guidance", "ink: exact strength")
    values = [field(page, label).input_value() for label in labels]
    assert values == ["a heart", "blue", str(2**63 - 1), "4", "2", "0.5"]
    expect(tiles(page)).to_have_count(2)
    assert download(page, "Download").read_bytes() == released_png(edit)
    assert settings_of(run_copied(page, tmp_path, "image.png", "mask.png")) == edit
    assert (pixels(opened(tmp_path / "image.png")) == pixels(noise())).all()
    assert [opened(tmp_path / "mask.png").getpixel(at)[3] for at in ((24, 16), (70, 50))] == [0, 255]
    press(page, "Use these settings")
    assert settings_of(generate(page)) == edit
    tiles(page).last.click()
    expect(page.locator("#caption")).to_have_text("a star")
    drop(page, "zimage-1.png", released_png(plain))
    expect(field(page, "Prompt")).to_have_value("a star")
    assert settings_of(generate(page)) == plain


@pytest.mark.parametrize(("recorded", "drawn"), [(0.6, 0.625), (0.9, 1)])
def test_a_released_edit_is_drawn_again_with_the_whole_steps_that_it_had(page, tmp_path, recorded, drawn):
    plain = {"prompt": "a star", "negative_prompt": "", "size": "96x64", "seed": 1, "lora": []}
    plain |= {"num_inference_steps": 8, "guidance_scale": 0}
    edit = released_png(plain | {"strength": recorded})
    files = [list(file) for file in (released_png(plain), edit, saved(noise()))]
    page.evaluate(STORE_AS_RELEASED, {"preferences": {}, "request": plain, "files": files})
    page.reload()
    expect(tiles(page)).to_have_count(2)
    assert settings_of(run_copied(page, tmp_path, "image.png", "mask.png")) == plain | {"strength": drawn}
    press(page, "Use these settings")
    assert settings_of(generate(page)) == plain | {"strength": drawn}
    field(page, "Change").fill("1")
    drop(page, "old.png", edit)
    expect(page.locator("#strength-value")).to_have_text(f"{drawn + 1e-9:.2f}")
    assert settings_of(generate(page)) == plain | {"strength": drawn}


def test_the_gallery_goes_on_after_the_sites_data_is_cleared(page, stand_in):
    generate(page, prompt="the first", **SMALL)
    wiped = {"origin": stand_in.url, "storageTypes": "indexeddb"}
    page.context.new_cdp_session(page).send("Storage.clearDataForOrigin", wiped)
    fill(page, prompt="the second")
    press(page, "Generate")
    expect(page.locator("#caption")).to_have_text("the second")
    expect(page.locator("#warnings")).to_have_text("")


def test_a_gallery_of_2000_reads_only_what_is_on_the_screen(page):
    generate(page, prompt="the newest", **SMALL)
    fill_gallery(page, 2000, saved(noise(64, 64)))
    page.reload()
    expect(tiles(page)).to_have_count(2001)
    expect(page.locator("#caption")).to_have_text("the newest")
    expect(tiles(page).nth(1)).to_have_attribute("title", "picture 2000")
    tiles(page).last.scroll_into_view_if_needed()
    expect(tiles(page).last.locator("img")).to_have_js_property("naturalWidth", 64)
    assert page.locator("#gallery img").count() < 30


def test_a_full_store_is_reported_and_loses_nothing(visit, stand_in):
    page = visit(stand_in, key=None)
    session, origin = page.context.new_cdp_session(page), {"origin": stand_in.url}
    session.send("Storage.overrideQuotaForOrigin", {**origin, "quotaSize": 100_000})
    page.locator("#key").fill(stand_in.key)
    press(page, "Save")
    expect(page.locator("#health")).to_have_attribute("data-tone", "good")
    assert generate(page, prompt="noise", width=256, height=256, steps=1).size == (256, 256)
    expect(page.locator("#warnings")).to_contain_text("storage is full")
    assert warns_before_leaving(page)
    start_from(page, 256, 256)
    expect(page.locator("#toasts")).to_contain_text("a reload will remove this picture")
    press(page, "Remove the picture")

    generate(page, prompt="a star", **SMALL)
    session.send("Storage.overrideQuotaForOrigin", origin)
    press(page, "Delete")
    expect(page.locator("#caption")).to_have_text("noise")
    page.reload()
    expect(page.locator("#caption")).to_have_text("noise")
    expect(page.locator("#warnings")).to_have_text("")
