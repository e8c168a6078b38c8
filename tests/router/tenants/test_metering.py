"""What each ending of a request costs its tenant, and that a crash or an outage loses none of it."""

import hashlib
import sqlite3
import time
from contextlib import closing, contextmanager
from itertools import count

import pytest

from benchmarks.support.lora_files import write_lora
from benchmarks.support.processes import wait_for
from benchmarks.support.receiver import Receiver
from benchmarks.support.rig import GENERATIONS
from benchmarks.support.shop import Customer, Shop, sql
from benchmarks.support.stand_in import SWITCH_SECONDS
from zimage_router.database.unsent import Unsent
from zimage_router.tenant_settings import TenantSettings

IMAGE = 2  # the GPU seconds that the scripted worker claims for an image of the default size
STEP = IMAGE / 8  # a worker bills the first step, and the one under way, at their usual time
HELD = 0.4  # how long a test lets a "hold" prompt run
NAMES = [f"t{number}" for number in range(40)]
QUOTAS = {"stream": 3, "whole": 3, "job": 3, "crowd": 3, "leaving": HELD}


def verdict(flagged):
    return 200, {}, {"results": [{"flagged": flagged}]}


@pytest.fixture(scope="module")
def shop(tmp_path_factory, database_url):
    with Shop(tmp_path_factory.mktemp("shop")) as shop, Receiver() as shop.judge:
        quotas = {name: {"gpuSecondsPerDay": seconds} for name, seconds in QUOTAS.items()}
        shop.write_tenants(**{name: {"imagesPerMinute": 20} for name in NAMES}, **quotas)
        loras = write_lora(shop.folder / "loras/neon.safetensors").parent
        shop.url, shop.names, shop.prompts = database_url, iter(NAMES), count()
        workers = [shop.pausing_worker(loras=loras, cache_dir=shop.folder / "cache") for _ in range(2)]
        settings = {"database_url": database_url, "moderation_url": shop.judge.url, "loras": loras}
        (shop.front,) = shop.routers(1, workers, **settings)
        (shop.narrow,) = shop.routers(1, workers[:1], **settings | {"database_url": ""})
        wait_for(lambda: Customer(shop.front, "operator").send("GET", "/v1/jobs").status == 200)
        yield shop


@pytest.fixture(autouse=True)
def lenient_judge(shop):
    shop.judge.answer = lambda post: verdict(False)


@pytest.fixture
def tenant(shop):
    return Customer(shop.front, next(shop.names))


def judge_images(shop, *answers):
    """The last answer repeats. Prompts pass."""
    left = [*answers]

    def answer(post):
        if isinstance(post.json["input"], str):
            return verdict(False)
        return left.pop(0) if left[1:] else left[0]

    shop.judge.answer = answer


def rows(shop, tenant):
    """(status, images, GPU seconds) of each request. The daily totals must be their sum."""
    mine = f"WHERE tenant = '{tenant.name}'"
    sums = ", ".join(
        f"(SELECT coalesce(sum({c}), 0) FROM zimage_usage {mine})" for c in ("images", "gpu_seconds")
    )
    found = sql(
        shop.url, f"SELECT status, images, gpu_seconds, {sums} FROM zimage_requests {mine} ORDER BY id"
    )
    for row in found[:1]:
        assert (int(row[3]), row[4]) == (sum(r[1] for r in found), pytest.approx(sum(r[2] for r in found)))
    return [(status, images, round(seconds, 3)) for status, images, seconds, *_ in found]


def held(shop, start):
    """Starts a request that stays on the GPU, and returns it after `HELD` seconds there."""
    prompt = f"hold {next(shop.prompts)}"
    started = start(prompt)
    wait_for(lambda: shop.drawn(prompt), interval=0.01)
    time.sleep(HELD + 0.2)
    return prompt, started


def remaining_images(tenant):
    return int(tenant.generate(size="nonsense").headers["x-ratelimit-remaining-images"])


def test_the_row_is_committed_before_the_response_and_says_who_asked(shop, tenant):
    tenant.send("POST", GENERATIONS, {"prompt": "secret", "n": 2}, x_request_id="order-7")
    assert rows(shop, tenant) == [("succeeded", 2, 2 * IMAGE)]
    job = tenant.send("POST", "/v1/jobs", {"prompt": "secret"}, x_request_id="order-8").json
    tenant.ended(job)
    assert rows(shop, tenant)[1] == ("succeeded", 1, IMAGE)
    key = hashlib.sha256(f"key-of-{tenant.name}".encode()).hexdigest()[:16]
    mine = f"FROM zimage_requests WHERE tenant = '{tenant.name}' ORDER BY id"
    assert sql(shop.url, f"SELECT request_id, job_id, key, model, size {mine}") == [
        ("order-7", None, key, "z-image-turbo", "128x128"),
        ("order-8", job["id"], key, "z-image-turbo", "128x128"),
    ]
    assert "secret" not in str(sql(shop.url, f"SELECT * {mine}"))


@pytest.mark.parametrize("fields", [{}, {"stream": True, "partial_images": 2}], ids=["plain", "stream"])
def test_a_client_that_leaves_pays_for_the_time_and_for_no_image(shop, tenant, fields):
    began = time.monotonic()
    _, call = held(shop, lambda prompt: tenant.start("POST", GENERATIONS, {"prompt": prompt, **fields}))
    call.leave()
    ((status, images, seconds),) = wait_for(lambda: rows(shop, tenant))
    assert (status, images, remaining_images(tenant)) == ("cancelled", 0, 19)
    assert HELD + STEP <= seconds <= time.monotonic() - began + 2 * STEP


def test_leaving_uses_up_the_quota(shop):
    tenant = Customer(shop.front, "leaving")
    held(shop, lambda prompt: tenant.start("POST", GENERATIONS, {"prompt": prompt}))[1].leave()
    wait_for(lambda: rows(shop, tenant))
    assert tenant.generate().error["code"] == "insufficient_quota"


def test_a_cancelled_job_pays_for_its_stored_images_and_the_one_under_way(shop, tenant):
    prompt, began = f"pause at 2 {tenant.name}", time.monotonic()
    job = tenant.submit(prompt, n=3, seed=0)
    wait_for(lambda: rows(shop, tenant) == [("unfinished", 0, 2 * IMAGE)])
    time.sleep(HELD + 0.5)
    tenant.send("POST", f"/v1/jobs/{job['id']}/cancel")
    wait_for(lambda: rows(shop, tenant)[0][2] > 2 * IMAGE)
    ((status, images, seconds),) = rows(shop, tenant)
    assert (status, images) == ("cancelled", 0)
    assert HELD + STEP <= seconds - 2 * IMAGE <= time.monotonic() - began + 2 * STEP


def test_a_blocked_image_costs_its_time(shop, tenant):
    judge_images(shop, verdict(True))
    assert tenant.generate().error["code"] == "moderation_blocked"
    assert b"moderation_blocked" in tenant.generate(stream=True).content
    assert tenant.ended(tenant.submit())["error"]["code"] == "moderation_blocked"
    assert (rows(shop, tenant), remaining_images(tenant)) == ([("failed", 0, IMAGE)] * 3, 17)


def test_our_fault_is_free_and_gives_back_the_images_that_were_not_delivered(shop, tenant):
    judge_images(shop, (500, {}, None))
    reply = tenant.generate(n=4)
    assert (reply.status, reply.headers["x-ratelimit-remaining-images"]) == (503, "20")
    judge_images(shop, verdict(False), (500, {}, None))
    assert tenant.generate(n=4, stream=True).content.count(b"b64_json") == 1
    judge_images(shop, verdict(False), (400, {}, None))
    assert tenant.ended(tenant.submit(n=4))["error"]["code"] == "internal_error"
    assert rows(shop, tenant) == [("failed", 0, 0), ("failed", 1, IMAGE), ("failed", 0, 0)]
    wait_for(lambda: remaining_images(tenant) == 19)


def test_a_retry_is_free(shop, tenant):
    prompt, call = held(shop, lambda prompt: tenant.start("POST", GENERATIONS, {"prompt": prompt}))
    (shop.folder / f"{shop.drawn(prompt)[0][0]}.full").touch()
    shop.release(prompt)
    assert (call.reply().status, len(shop.drawn(prompt))) == (200, 2)
    assert rows(shop, tenant) == [("succeeded", 1, IMAGE)]


def test_undoing_another_tenants_lora_is_free(shop):
    styled, plain = (Customer(shop.narrow, next(shop.names)) for _ in range(2))
    for tenant, fields, seconds in ((styled, {"lora": "neon"}, IMAGE + SWITCH_SECONDS), (plain, {}, IMAGE)):
        assert tenant.generate(**fields).images[0]["timings"]["lora_switch_ms"] > 0
        assert tenant.get("/v1/account")["used"] == {"images": 1, "gpu_seconds": seconds}


def test_ten_images_stop_at_the_first_that_passes_the_quota(shop):
    stream, whole, stored = (Customer(shop.front, name) for name in ("stream", "whole", "job"))
    events = stream.generate("ten in a stream", n=10, stream=True).content
    assert (events.count(b"b64_json"), b"insufficient_quota" in events) == (2, True)
    assert (rows(shop, stream), len(shop.drawn("ten in a stream"))) == ([("failed", 2, 2 * IMAGE)], 2)

    assert "too little for this n" in whole.generate("ten at once", n=10).error["message"]
    assert (shop.drawn("ten at once"), len(whole.generate(n=2).images)) == ([], 2)

    job = stored.submit("ten in a job", n=10)
    wait_for(lambda: shop.drawn("ten in a job") and stored.job(job)["status"] == "queued")
    assert (rows(shop, stored), len(shop.drawn("ten in a job"))) == ([("unfinished", 0, 2 * IMAGE)], 2)


def test_images_in_flight_count_against_the_quota(shop):
    tenant = Customer(shop.front, "crowd")
    calls = [tenant.start("POST", GENERATIONS, {"prompt": "hold crowd", "size": "256x256"}) for _ in range(4)]
    wait_for(lambda: shop.drawn("hold crowd") and shop.front.metric("zimage_router_waiting_images") == 3)
    shop.release("hold crowd")
    assert sorted(call.reply().status for call in calls) == [200, 429, 429, 429]
    assert len(shop.drawn("hold crowd")) == 1


def restart(router):
    router.kill()
    router.start()
    router.wait_until_ready()


@contextmanager
def outage(url, request):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=60)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield
    else:
        (postgres := request.getfixturevalue("postgres")).kill()
        try:
            yield
        finally:
            postgres.start()


def test_what_was_delivered_is_billed_once_after_kill_9_even_in_an_outage(shop, tenant, request):
    assert [tenant.generate().status for _ in range(12)] == [200] * 12
    restart(shop.front)
    assert rows(shop, tenant) == [("succeeded", 1, IMAGE)] * 12
    wait_for(lambda: tenant.send("GET", "/v1/usage").status == 200)
    with outage(shop.url, request):
        assert [len(tenant.generate(n=2).images) for _ in range(3)] == [2] * 3
        shop.front.kill()
        unsent = Unsent(TenantSettings(database_url=shop.url, data_dir=shop.folder / "zimage"))
        saved = unsent.path.read_bytes()
    assert len(rows(shop, tenant)) == 12
    # The second time, the router had died after the commit, and before it emptied the file.
    for _ in range(2):
        shop.front.kill()
        unsent.path.write_bytes(saved)
        assert len(unsent.first(-1)) == 3
        restart(shop.front)
        wait_for(lambda: not unsent.first(-1))
        assert rows(shop, tenant)[12:] == [("succeeded", 2, 2 * IMAGE)] * 3
    assert (tenant.images_used(), unsent.path.stat().st_mode & 0o077) == (18, 0)
