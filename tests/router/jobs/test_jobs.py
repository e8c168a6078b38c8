"""Jobs, their results and webhooks, limits and usage: through two routers, on each database."""

import base64
import io
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
from PIL import Image
from standardwebhooks import Webhook, WebhookVerificationError

from benchmarks.support.lora_files import write_lora
from benchmarks.support.processes import wait_for
from benchmarks.support.receiver import Receiver
from benchmarks.support.rig import GENERATIONS, Call, client_of, wait_until_queued
from benchmarks.support.shop import OPERATOR, Customer, Shop, fetch, secret_of
from zimage_router.client import Client
from zimage_router.jobs.webhooks import PER_RECEIVER

TENANTS = {
    **{name: {"webhookSecret": secret_of(name), "uploadBytes": "1Gi"} for name in ("acme", "globex")},
    **{name: {} for name in ("counted", "paged", "full", "leaving", "racing")},
    "limited": {"imagesPerMinute": 10},
    "flooding": {"imagesPerMinute": 200},
    "capped": {"gpuSecondsPerDay": 3},
}


@pytest.fixture(scope="module")
def shop(database_url, tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("shop")) as shop:
        shop.write_tenants(**TENANTS)
        shop.loras = write_lora(shop.folder / "loras/face.safetensors").parent
        shop.both = shop.routers(
            2,
            shop.workers(1, loras=shop.loras, cache_dir=shop.folder / "cache"),
            database_url=database_url,
            loras=shop.loras,
            webhook_hosts="127.0.0.1",
            job_limit=30,
        )
        yield shop


def customers(shop, name):
    return [Customer(router, name) for router in shop.both]


@pytest.fixture
def acme(shop):
    return customers(shop, "acme")[0]


@pytest.fixture
def held(shop, request):
    """Keeps the worker, and the places ahead of it in both routers, so that acme's next jobs stay queued."""
    prompt, (first, second) = f"hold {request.node.name}", customers(shop, "acme")
    jobs = [first.submit(prompt, size="512x512", num_inference_steps=100)]
    wait_for(lambda: shop.drawn(prompt))
    jobs += [customer.submit(n=2) for customer in (first, second)]
    wait_for(lambda: all(first.job(job)["status"] == "running" for job in jobs))
    yield SimpleNamespace(job=jobs[0], release=lambda: shop.release(prompt))
    shop.release(prompt)
    for job in jobs:
        first.ended(job)


def png(side=64, colour="red"):
    Image.new("RGB", (side, side), colour).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_a_job_draws_what_a_plain_request_draws_and_any_router_serves_it(shop):
    first, second = customers(shop, "acme")
    fields = {"prompt": "a cat\0 猫", "n": 2, "lora": "face", "quality": "hd"}
    job = first.submit(**fields)
    assert (job["status"], job["result"], job["error"]) == ("queued", None, None)
    result = second.ended(job)["result"]
    plain = first.generate(**fields, seed=result["data"][0]["seed"])
    assert result["warnings"] == plain.json["warnings"] != []
    for stored, drawn in zip(result["data"], plain.images, strict=True):
        assert stored["url"].startswith(second.router.url)
        assert fetch(stored["url"]) == (200, base64.b64decode(drawn["b64_json"]))
        assert (stored["settings"], stored["loras"]) == (drawn["settings"], drawn["loras"])


def test_an_edit_of_the_largest_size_is_stored_whole(acme):
    image = Image.effect_noise((2048, 2048), 90).convert("RGB")
    image.save(file := io.BytesIO(), "bmp")
    (corner := Image.new("L", image.size)).putpixel((0, 0), 255)
    corner.save(mask := io.BytesIO(), "png")
    with Client(acme.router.url, "key-of-acme") as client:
        job = client.submit("keep it", image=file.getvalue(), mask=mask.getvalue())
    _, kept = fetch(acme.ended({"id": job.id})["result"]["data"][0]["url"])
    assert Image.open(io.BytesIO(kept)).tobytes()[3:] == image.tobytes()[3:]


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"lora": "absent"}, 404, "lora"),
        ({"stream": True}, 400, "stream"),
        ({"loar": "face"}, 400, "loar"),
        ({"image": base64.b64encode(b"no image").decode()}, 400, "image"),
        ({"webhook_url": "http://localhost/"}, 400, "webhook_url"),
        ({"webhook_url": 0}, 400, "webhook_url"),
        ({"control_image": base64.b64encode(png()).decode()}, 400, "control_image"),  # no worker has one
    ],
)
def test_a_bad_job_is_refused_at_once(acme, fields, status, param):
    reply = acme.send("POST", "/v1/jobs", {"prompt": "x", **fields})
    assert (reply.status, reply.error["param"]) == (status, param)


def test_an_error_at_the_worker_fails_the_job(acme):
    job = acme.ended(acme.submit("too long"))
    assert (job["status"], job["result"], job["error"]["param"]) == ("failed", None, "prompt")


def test_one_idempotency_key_makes_one_job(shop):
    def send(customer, **fields):
        return customer.send("POST", "/v1/jobs", {"prompt": "once", **fields}, idempotency_key="é-1")

    with ThreadPoolExecutor(6) as threads:
        (id,) = {reply.json["id"] for reply in threads.map(send, customers(shop, "acme") * 3)}
    acme, globex = customers(shop, "acme")[0], customers(shop, "globex")[0]
    acme.ended({"id": id})
    assert (send(acme).json["status"], len(shop.drawn("once"))) == ("succeeded", 1)
    for other in ({"seed": 1}, {"image": base64.b64encode(png()).decode()}):
        assert (send(acme, **other).status, send(acme, **other).error["code"]) == (409, "conflict")
    assert send(globex, seed=1).json["id"] != id


def test_pages_have_every_job_once_newest_first(shop):
    paged = customers(shop, "paged")[0]
    ids = [paged.submit()["id"] for _ in range(5)]
    first = paged.get("/v1/jobs?limit=3")
    second = paged.get(f"/v1/jobs?limit=3&after={first['last_id']}")
    assert [job["id"] for job in first["data"] + second["data"]] == ids[::-1]
    assert (first["has_more"], second["has_more"]) == (True, False)
    for query in ("limit=101", "limit=0", "after=%00", "status=done"):
        assert paged.send("GET", f"/v1/jobs?{query}").error["param"] == query.partition("=")[0]
    assert paged.send("GET", "/v1/jobs/%00").status == 404


def test_cancel_and_delete_stop_a_job_wherever_it_runs(shop, held):
    first, second = customers(shop, "acme")
    waiting = first.submit("never drawn")
    assert second.send("DELETE", f"/v1/jobs/{waiting['id']}").json["status"] == "cancelled"
    for _ in range(2):
        assert second.send("POST", f"/v1/jobs/{held.job['id']}/cancel").json["status"] == "cancelled"
    assert first.ended(first.submit())["status"] == "succeeded"  # so the worker is free, with no release
    assert (first.job(held.job)["status"], shop.drawn("never drawn")) == ("cancelled", [])


def test_a_cancel_that_races_the_end_leaves_the_images_or_costs_nothing(shop):
    first, second = customers(shop, "racing")
    kept = 0
    for number in range(12):
        job = first.submit(f"race {number}", n=2)
        if number == 0:
            first.ended(job)
        wait_for(lambda: len(shop.drawn(f"race {number}")) == 2, interval=0.002)  # noqa: B023
        time.sleep(0.004 * number)
        answer = second.send("POST", f"/v1/jobs/{job['id']}/cancel").json
        assert first.job(job)["status"] == answer["status"]
        if answer["status"] != "cancelled":
            assert [fetch(image["url"])[0] for image in answer["result"]["data"]] == [200, 200]
            kept += 2
    assert first.images_used() == kept > 0


def test_delete_removes_the_images_of_a_finished_job(acme):
    job = acme.ended(acme.submit())
    url = job["result"]["data"][0]["url"]
    deleted = acme.send("DELETE", f"/v1/jobs/{job['id']}").json
    assert (deleted["status"], deleted["result"], fetch(url)[0]) == ("succeeded", None, 404)


def test_a_waiting_job_takes_a_new_version_of_its_lora_and_fails_without_one(shop, acme, held):
    files = {seed: write_lora(shop.folder / f"{seed}.safetensors", seed=seed).read_bytes() for seed in (1, 2)}
    for name in ("replaced", "face"):
        assert acme.upload(name, files[1]).status == 200
    replaced, deleted = acme.submit(lora="replaced"), acme.submit(lora="face")
    with ThreadPoolExecutor() as threads:
        deletion = threads.submit(acme.send, "DELETE", "/v1/loras/face")
        sha256 = acme.upload("replaced", files[2]).json["sha256"]
    assert deletion.result().status == 200
    held.release()
    assert acme.ended(replaced)["result"]["data"][0]["loras"][0]["sha256"] == sha256
    assert acme.ended(deleted)["error"]["code"] == "not_found"  # and it is not drawn with the shared `face`


def test_waiting_jobs_are_demand_and_have_a_limit(shop, acme, held):
    full = customers(shop, "full")[0]
    replies = [full.send("POST", "/v1/jobs", {"prompt": "x"}) for _ in range(40)]
    accepted = [reply.json for reply in replies if reply.status == 202]
    refused = [reply for reply in replies[30:] if reply.status == 429]
    assert len(accepted) == 40 - len(refused) <= 35  # a count of the waiting ones leaves out the taken ones
    assert "--job-limit" in refused[0].error["message"]
    for router in shop.both:  # each has taken two, and a job of this worker takes 2 s
        wait_for(lambda: router.metric("zimage_router_stored_jobs") == len(accepted) - 4)  # noqa: B023
        assert router.metric("zimage_router_stored_work_seconds") == pytest.approx(
            2 * (len(accepted) - 4), rel=0.1
        )
    assert acme.submit()  # the limit is each tenant's own
    for job in accepted:
        full.send("POST", f"/v1/jobs/{job['id']}/cancel")


def test_the_jobs_of_a_removed_tenant_wait_for_its_return(shop, held):
    leaving, operator = customers(shop, "leaving"), customers(shop, OPERATOR)[0]
    *_, last = [leaving[0].submit() for _ in range(6)]
    shop.write_tenants(**{name: fields for name, fields in TENANTS.items() if name != "leaving"})
    wait_for(lambda: all(customer.send("GET", "/v1/jobs").status == 401 for customer in leaving))
    held.release()
    operator.ended(operator.submit())
    wait_for(lambda: operator.router.metric("zimage_router_stored_work_seconds") == 0)
    assert (operator.job(last)["status"], operator.job(last)["tenant"]) == ("queued", "leaving")
    shop.write_tenants(**TENANTS)
    assert operator.ended(last)["status"] == "succeeded"


def test_a_plain_request_gets_a_signed_url_without_a_bucket(shop, acme):
    proxy = {"x_forwarded_proto": "https", "x_forwarded_host": "shop.test", "x_forwarded_prefix": "/draw/"}
    (image,) = acme.send("POST", GENERATIONS, {"prompt": "x", "response_format": "url"}, **proxy).images
    assert image["url"].startswith("https://shop.test/draw/v1/outputs/")
    url = image["url"].replace("https://shop.test/draw", shop.both[1].url)
    assert Image.open(io.BytesIO(fetch(url)[1])).size == (128, 128)
    later = re.sub(r"expires=\d", "expires=9", url)
    assert [fetch(wrong)[0] for wrong in (later, url + "0", url + "%C3%A9")] == [404, 404, 404]
    assert Call(acme.router, "GET", url.removeprefix(shop.both[1].url), b"a body").reply().status == 401


def test_a_webhook_is_signed_and_retried_and_follows_no_redirect(acme, receiver):
    with Receiver() as elsewhere:
        receiver.answer = lambda post: (
            307 if len(receiver.posts) == 1 else 200,
            {"location": elsewhere.url},
            None,
        )
        job = acme.submit("猫", webhook_url=f"{receiver.url}/done?order=1")
        wait_for(lambda: len(receiver.posts) == 2)
        assert elsewhere.posts == []
    assert len({(post.path, post.headers["webhook-id"]) for post in receiver.posts}) == 1
    post = receiver.posts[-1]
    event = Webhook(secret_of("acme")).verify(post.body, post.headers)
    assert (post.path, event["type"], event["data"]["id"]) == ("/done?order=1", "job.succeeded", job["id"])
    assert fetch(event["data"]["result"]["data"][0]["url"])[0] == 200
    with pytest.raises(WebhookVerificationError):
        Webhook(secret_of("globex")).verify(post.body, post.headers)


def test_a_webhook_needs_a_secret_of_the_callers_own(shop, receiver):
    for name, missing in (("paged", "webhookSecret"), (OPERATOR, "ZIMAGE_WEBHOOK_SECRET")):
        reply = customers(shop, name)[0].send(
            "POST", "/v1/jobs", {"prompt": "x", "webhook_url": receiver.url}
        )
        assert missing in reply.error["message"]


def test_a_receiver_that_hangs_holds_up_no_other(acme, receiver):
    answered = threading.Event()
    with Receiver(lambda post: (answered.wait(), 204, {}, None)[1:]) as slow:
        for job in [acme.submit("too long", webhook_url=slow.url) for _ in range(2 * PER_RECEIVER + 4)]:
            acme.ended(job)
        acme.submit("too long", webhook_url=receiver.url)
        assert wait_for(lambda: receiver.posts)[0].json["type"] == "job.failed"
        assert len(slow.posts) <= 2 * PER_RECEIVER
        answered.set()
        wait_for(lambda: len(slow.posts) == 2 * PER_RECEIVER + 4)


def test_usage_counts_each_delivered_image_once(shop):
    first, second = customers(shop, "counted")
    shop.flag(SimpleNamespace(settings={"worker_id": "worker-0"}), "full").touch()  # so one job is retried
    assert len(first.generate(n=2).images) == 2
    assert second.send("POST", GENERATIONS, {"prompt": "x"}, accept="image/png").status == 200
    assert first.generate(stream=True, partial_images=2).content.count(b"event: ") == 3
    assert first.generate("not finite").status == 500
    assert second.ended(first.submit(n=3))["status"] == "succeeded"
    wait_for(lambda: second.get("/v1/account")["used"]["images"] >= 7 and first.images_used() >= 7)
    (row,) = first.get("/v1/usage")["data"]
    assert (row["tenant"], row["images"], row["gpu_seconds"]) == ("counted", 7, pytest.approx(14, abs=0.1))
    assert row in customers(shop, OPERATOR)[0].get(f"/v1/usage?start={row['day']}&end={row['day']}")["data"]
    assert first.get("/v1/usage?start=2020-01-01&end=2020-12-31")["data"] == []
    for query in ("start=yesterday", "start=2021-01-02&end=2021-01-01", "start=2000-01-01", "start_time=1"):
        assert first.send("GET", f"/v1/usage?{query}").error["param"] == query.partition("=")[0]


def test_images_per_minute_holds_across_routers_with_openais_headers(shop):
    first, second = customers(shop, "limited")
    assert first.generate(n=4).headers["x-ratelimit-remaining-images"] == "6"
    job = second.submit(n=5)
    with pytest.raises(openai.RateLimitError, match="imagesPerMinute of 10") as refusal:
        client_of(first.router, "key-of-limited").images.generate(prompt="x", n=2)
    headers = refusal.value.response.headers
    assert refusal.value.code == "rate_limit_exceeded"
    assert (headers["x-ratelimit-limit-requests"], headers["x-ratelimit-remaining-images"]) == ("10", "1")
    assert re.fullmatch(r"1m0s|\d\ds", headers["x-ratelimit-reset-images"])
    assert 30 < int(headers["retry-after"]) <= 60
    assert [second.generate().status, first.generate().status] == [200, 429]
    second.ended(job)


def test_a_flood_of_both_routers_gets_its_limit_and_no_more(shop):
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda c: c.generate("too long", n=5), customers(shop, "flooding") * 40)
        # A request that passes the limit may still get the 429 of a full queue.
        admitted = 5 * sum(reply.error["code"] != "rate_limit_exceeded" for reply in replies)
    assert 195 <= admitted <= 200


def test_the_daily_quota_refuses_requests_even_in_the_queue_and_holds_jobs(shop):
    first, second = customers(shop, "capped")
    using = first.start("POST", GENERATIONS, {"prompt": "hold capped", "size": "512x512"})
    wait_for(lambda: shop.drawn("hold capped"))
    # The second router learns of the usage up to a second late. Until then, acme is ahead in its queue.
    other = customers(shop, "acme")[1].start("POST", GENERATIONS, {"prompt": "hold acme", "size": "512x512"})
    queued = second.start("POST", GENERATIONS, {"prompt": "x", "priority": "batch"})
    wait_until_queued(second.router, 2)
    job = second.submit()
    shop.release("hold capped")
    assert using.reply().status == 200
    for reply in (queued.reply(), first.generate(), second.send("POST", "/v1/jobs", {"prompt": "x"})):
        assert (reply.status, reply.error["code"]) == (429, "insufficient_quota")
        assert "gpuSecondsPerDay of 3" in reply.error["message"]
        assert (reply.headers["x-ratelimit-remaining-gpu-seconds"], reply.headers["x-should-retry"]) == (
            "0",
            "false",
        )
    wait_for(lambda: first.job(job)["status"] == "queued")
    shop.release("hold acme")
    assert (other.reply().status, first.job(job)["status"]) == (200, "queued")


def test_the_typed_client_has_jobs_uploads_and_usage(shop):
    with Client(shop.both[0].url, "key-of-globex") as client:
        assert client.upload_lora("a b?/é", write_lora(shop.folder / "own.safetensors")).name == "a b?/é"
        job = client.submit("a cat", lora="a b?/é", idempotency_key="typed")
        wait_for(lambda: client.job(job.id).result)
        assert client.jobs(limit=1).data[0].id == job.id
        assert client.cancel_job(job.id).result
        assert client.delete_job(job.id).result is None
        assert client.usage()[0].tenant == "globex"
        client.delete_lora("a b?/é")
        assert [entry.name for entry in client.loras()] == ["face"]
