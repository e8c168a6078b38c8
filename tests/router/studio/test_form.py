"""What the form holds: defaults, typed values, other tools' settings, and the lists of LoRAs."""

from typing import get_args

from PIL.PngImagePlugin import PngInfo
from playwright.sync_api import expect

from benchmarks.support.lora_files import lora_bytes
from benchmarks.support.page import SMALL, add_lora, drop, field, fill, generate, press
from benchmarks.support.pictures import noise, saved, settings_of
from zimage_core.schedules import Scheduler
from zimage_core.spec import Sampler

A1111 = """a fox in the snow <lora:ink:0.5>
Negative prompt: blurry
Steps: 5, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 2, Seed: 9007199254740993, Size: 96x64, \
Clip skip: 2, ADetailer model: <b>face</b>"""


def answer_with(page, name, change):
    """From now on, the page sees this list of the router's after `change`."""

    def answer(route):
        change(listed := route.fetch().json())
        route.fulfill(json=listed)

    page.route(f"**/v1/{name}", answer)


def refresh(page):
    page.evaluate("""async () => {
        const main = document.querySelector("script").src;
        await (await import(new URL("server/state.js", main))).refresh();
    }""")


def test_another_checkpoint_replaces_restored_defaults_but_not_typed_values(page):
    def drawn(*names):
        settings = settings_of(generate(page))
        return [settings.get(name) for name in names]

    generate(page, prompt="a star", **SMALL)
    press(page, "Use these settings")
    page.reload()
    field(page, "Checkpoint").select_option("base")
    assert drawn("num_inference_steps", "true_cfg_scale", "negative_prompt") == [10, 4, "blurry"]

    press(page, "Use these settings")
    fill(page, steps=3)
    field(page, "Checkpoint").select_option("")
    assert drawn("num_inference_steps", "true_cfg_scale", "negative_prompt") == [3, None, ""]

    press(page, "Use these settings")
    field(page, "Checkpoint").select_option("base")
    press(page, "Keep the picture's settings")
    assert drawn("num_inference_steps", "true_cfg_scale", "negative_prompt") == [3, None, ""]


def test_a_checkpoints_old_negative_prompt_does_not_stay(page):
    field(page, "Checkpoint").select_option("base")
    expect(field(page, "Negative prompt")).to_have_value("blurry")
    answer_with(page, "checkpoints", lambda listed: listed["data"][0]["defaults"].pop("negative_prompt"))
    page.reload()
    expect(field(page, "Steps")).to_have_attribute("placeholder", "10")
    expect(field(page, "Negative prompt")).to_have_value("")


def test_a_hash_that_comes_and_goes_is_no_change_and_leaves_the_focus(page):
    add_lora(page, "ink")
    generate(page, prompt="a star", **SMALL)
    press(page, "Use these settings")
    field(page, "ink: exact strength").fill("")
    page.keyboard.type("0.")
    answer_with(page, "loras", lambda listed: [lora.update(sha256=None) for lora in listed["data"]])
    refresh(page)
    expect(page.locator("#chosen-loras")).to_contain_text("the version that drew")
    expect(page.locator("#chosen-loras")).not_to_contain_text("changed")
    page.keyboard.type("35")
    assert settings_of(generate(page))["lora"][0]["scale"] == 0.35


def test_typed_values_are_kept_and_full_width_ones_are_read(page):
    fill(page, width=1024, height=1024)
    page.reload()
    expect(page.locator("#examples button")).to_have_count(3)  # the model's own size is known
    expect(field(page, "Width")).to_have_value("1024")
    page.get_by_text("Advanced").click()
    settings = settings_of(generate(page, prompt="a star", seed="４２", sigmas="１，0.6、0。2", **SMALL))
    assert (settings["seed"], settings["sigmas"]) == (42, [1, 0.6, 0.2])
    for label, choices in (("Sampler", Sampler), ("Scheduler", Scheduler)):
        expect(field(page, label).locator("option")).to_have_text(["Auto", *get_args(choices)])


def test_a_size_is_typed_while_the_models_own_size_arrives(page):
    answer_with(page, "workers", lambda listed: listed["data"].clear())
    page.reload()
    expect(page.locator("#health")).to_have_text("0 of 0 ready")
    field(page, "Width").select_text()
    page.unroute_all(behavior="wait")
    refresh(page)
    expect(field(page, "Height")).to_have_value("128")
    page.keyboard.type("256")
    assert generate(page, prompt="a star", steps=1).size == (256, 128)


def test_the_menu_says_when_it_has_more_loras(page):
    def multiply(listed):
        listed["data"] = [listed["data"][-1] | {"name": f"n{i}", "status": "ready"} for i in range(130)]

    answer_with(page, "loras", multiply)
    page.reload()
    page.locator("#lora-search").click()
    expect(page.get_by_text("These are 100 of 130")).to_be_in_viewport()
    page.locator("#lora-search").fill("n129")
    expect(page.locator("#lora-menu li")).to_have_count(1)


def test_a_tenant_deletes_its_own_lora_and_is_offered_no_other(visit, stand_in):
    page = visit(stand_in, "acme-key")
    drop(page, "50% off?.safetensors", lora_bytes(rank=1))
    expect(page.locator("#chosen-loras b")).to_have_text(["50% off?"])
    stored = stand_in.loras / "tenants/acme/50% off?.safetensors"
    press(page, "Uploaded LoRAs")
    expect(page.locator("#own-list")).not_to_contain_text("ink")
    press(page, "Delete 50% off?")
    press(page, "Cancel")
    assert stored.exists()
    press(page, "Delete 50% off?")
    page.locator("#own-list .danger").press("Enter")
    expect(page.locator("#own-list")).not_to_contain_text("50% off?")
    expect(page.locator("#chosen-loras b")).to_have_count(0)
    assert not stored.exists()


def check_offer(page):
    expect(page.locator("#offer-title")).to_contain_text("has settings from A1111")
    press(page, "Use its settings")
    expect(page.locator("#unused")).to_contain_text("ADetailer model: <b>face</b>")
    settings = settings_of(generate(page))
    assert settings.pop("lora")[0]["scale"] == 0.5
    wanted = {"prompt": "a fox in the snow", "negative_prompt": "blurry", "size": "96x64", "seed": 2**53 + 1}
    wanted |= {"num_inference_steps": 5, "sampler": "dpmpp_2m", "scheduler": "karras", "true_cfg_scale": 2}
    assert wanted.items() <= settings.items()
    assert "strength" not in settings


def test_pasted_text_offers_its_settings(page):
    page.evaluate("(text) => navigator.clipboard.writeText(text)", A1111)
    field(page, "Prompt").press("Control+v")
    expect(field(page, "Prompt")).to_have_value(A1111)
    check_offer(page)


def test_another_tools_image_offers_its_settings(page):
    (chunks := PngInfo()).add_text("parameters", A1111)
    fill(page, prompt="my draft")
    drop(page, "00012-fox.png", saved(noise(), pnginfo=chunks))
    expect(page.locator("#source canvas")).to_be_visible()
    expect(field(page, "Prompt")).to_have_value("my draft")
    check_offer(page)
