"""The queue, jobs, and a tenant's usage and limits, on a router with a database."""

import json
import time
import urllib.request

import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.support.fleet import Fleet, fetch
from benchmarks.support.lora_files import lora_bytes
from benchmarks.support.page import (
    SLOW,
    SMALL,
    click,
    download,
    drop,
    fill,
    generate,
    open_view,
    paint_mask,
    press,
    tiles,
)
from benchmarks.support.pictures import saved
from benchmarks.support.processes import wait_for

TENANTS = """
artist: {keys: [artist-key]}
counted: {keys: [counted-key], imagesPerMonth: 3, imagesPerMinute: 5, uploadBytes: 1Ki}
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("queue")
    (folder / "tenants.yaml").write_text(TENANTS)
    (folder / "loras").mkdir()
    with Fleet(folder) as fleet:
        workers = fleet.workers(1, STAND_IN_STEP_SECONDS=0.01)
        settings = {"tenants_file": folder / "tenants.yaml", "data_dir": folder / "data"}
        yield fleet.router(workers, loras=folder / "loras", **settings), workers[0]


def jobs(router):
    request = urllib.request.Request(f"{router.url}/v1/jobs", headers={"Authorization": "Bearer artist-key"})
    return json.loads(fetch(request))["data"]


def test_generate_does_not_wait_and_a_long_picture_survives_a_reload(visit, servers):
    router, worker = servers
    page = visit(router, "artist-key")
    generate(page, prompt="the first", **SMALL)
    assert jobs(router) == []
    fill(page, prompt="endless", **SLOW)
    press(page, "Generate")
    expect(page.locator("#activity")).to_contain_text("Drawing")
    click(tiles(page).first)  # the gallery answers meanwhile
    expect(page.locator("#stage")).to_have_attribute("data-state", "done")
    first = download(page, "Download").read_bytes()
    fill(page, prompt="long", width=320, height=256, steps=12, pictures=2, seed=2**62 + 1)
    press(page, "Generate")
    expect(page.locator("#activity")).to_contain_text("It goes on if you close this page")

    page.on("dialog", lambda dialog: dialog.dismiss())  # so that a needless warning stops the reload
    page.reload()
    other = page.context.new_page()
    other.goto(page.url)
    for tab in (page, other):
        expect(tab.locator("#queue li")).to_have_count(2)
    press(page, "Cancel endless")
    for tab in (page, other):
        expect(tab.locator("#queue li")).to_have_count(0)
        expect(tiles(tab)).to_have_count(3)
    expect(page.locator("#problem")).to_be_hidden()
    click(tiles(page).first)  # only the tab that collected it first has turned to it
    expect(page.locator("#facts")).to_contain_text(f"320 × 256Seed {2**62 + 2}")
    assert download(page, "Download").read_bytes() != first
    wait_for(lambda: [job["result"] for job in jobs(router)] == [None, None])  # the server keeps no copy
    assert [job["status"] for job in jobs(router)] == ["succeeded", "cancelled"]
    wait_for(lambda: worker.report()["queue_depth"] == 0)


@pytest.mark.parametrize("size", [(2400, 2000), (1600, 1200)])
def test_a_masked_edit_is_as_long_as_the_part_that_is_drawn(visit, servers, size):
    page = visit(servers[0], "artist-key")
    before = jobs(servers[0])
    drop(page, "photo.jpeg", saved(Image.new("RGB", size), "jpeg"))
    paint_mask(page, (0.4, 0.5), (0.5, 0.5))
    if size == (1600, 1200):  # the router would draw this one whole
        fill(page, context=32)
    assert generate(page, prompt="a star").size == size
    assert len(jobs(servers[0])) == len(before)


def test_a_border_counts_towards_a_long_request(visit, servers):
    page = visit(servers[0], "artist-key")
    generate(page, prompt="a star", width=240, height=240)
    before = jobs(servers[0])
    press(page, "Extend")
    fill(page, left=200)
    page.keyboard.press("Enter")
    expect(tiles(page)).to_have_count(2)
    assert len(jobs(servers[0])) == len(before) + 1


def test_a_job_that_ends_in_the_second_of_its_start_does_not_show_a_time_of_zero(visit, servers):
    def in_one_second(route):
        job = route.fetch().json()
        route.fulfill(json=job | {"created": job["finished"]})

    page = visit(servers[0], "artist-key")
    page.route(lambda url: url.split("/")[-2] == "jobs", in_one_second)
    generate(page, prompt="long", width=320, height=256, steps=40)
    expect(page.locator("#facts > *").last).to_have_text("1 s")
    page.unroute_all(behavior="wait")


def test_a_job_is_cancelled_without_waiting_for_the_next_poll(visit, servers):
    page = visit(servers[0], "artist-key", before=lambda page: page.clock.install())
    page.clock.pause_at(time.time() + 1000)
    fill(page, prompt="endless", **SLOW)
    with page.expect_request_finished(lambda request: "/v1/jobs/" in request.url):
        press(page, "Generate")
    press(page, "Cancel endless")
    expect(page.locator("#queue li")).to_have_count(0)
    assert jobs(servers[0])[0]["status"] == "cancelled"


def test_without_jobs_many_requests_wait_in_the_page_and_it_still_answers(page):
    fill(page, prompt="endless", **SLOW)
    for _ in range(3):
        page.keyboard.press("Control+Enter")
    fill(page, prompt="quick", steps=1, **SMALL)
    for _ in range(4):
        page.keyboard.press("Control+Enter")
    expect(page.locator("#queue li")).to_have_count(7)
    with page.expect_response("**/v1/workers"):  # seven streams would take all the browser's connections
        open_view(page, "Cluster")
    open_view(page, "Create")
    for name in ("quick", "endless", "endless", "endless"):
        press(page, f"Cancel {name}")
    expect(page.locator("#queue li")).to_have_count(0)
    expect(tiles(page)).to_have_count(3)


def test_a_tenant_sees_its_month_and_its_requests_and_limits_in_plain_words(visit, servers):
    page = visit(servers[0], "counted-key")
    generate(page, prompt="a star", pictures=2, **SMALL)
    alert = page.get_by_role("alert")
    for count, text in ((2, "has 1 of its 3 pictures left this month"), (6, "5 pictures a minute. Ask for")):
        fill(page, pictures=count)
        page.keyboard.press("Control+Enter")
        expect(alert).to_contain_text(text)
    drop(page, "large.safetensors", lora_bytes(rank=1))
    expect(alert).to_contain_text("Your LoRAs may take 1 KiB, and 1 KiB is left")
    open_view(page, "Cluster")
    for text in ("Pictures this month2of 3", "GPU seconds this month"):
        expect(page.locator("#usage-figures")).to_contain_text(text)
    expect(page.locator("#recent-rows tr")).to_contain_text(["Succeeded264 × 64"])
    expect(page.locator(".worker")).not_to_contain_text("No LoRA")  # a tenant cannot know that
