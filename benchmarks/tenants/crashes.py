"""Jobs, while routers, workers and PostgreSQL are killed in turn.

python -m benchmarks.tenants.crashes [JOBS]
"""

import asyncio
import sys
import time
from collections import Counter, defaultdict
from itertools import count

import aiohttp
from standardwebhooks import Webhook

from benchmarks.support.receiver import Receiver
from benchmarks.support.shop import WHOLE_RUN, secret_of
from benchmarks.tenants.rig import Balancer, query, service

TENANTS = {name: {"webhookSecret": secret_of(name)} for name in ("acme", "globex")}
KILL_SECONDS = 10
CLIENTS = 8
PATIENCE_SECONDS = 180  # with no progress


def tenant_of(number):
    return [*TENANTS][number % len(TENANTS)]


async def kill_in_turn(shop, kills):
    for turn in count():
        for kind, servers in (
            ("routers", shop.fronts),
            ("workers", shop.gpus),
            ("PostgreSQL", [shop.postgres]),
        ):
            await asyncio.sleep(KILL_SECONDS)
            victim = servers[turn % len(servers)]
            await asyncio.shield(asyncio.to_thread(lambda: (victim.kill(), victim.start())))  # noqa: B023
            kills[kind] += 1


async def submit(balancer, numbers, receiver, ids):
    """As a careful client does: it repeats a call that failed, with the same key."""
    for number in numbers:
        body = {
            "prompt": f"job {number}",
            "size": "64x64",
            "webhook_url": f"{receiver.url}/{tenant_of(number)}",
        }
        key = {"Idempotency-Key": str(number)}
        while (reply := await balancer.call(f"key-of-{tenant_of(number)}", "/v1/jobs", body, **key))[
            0
        ] != 202:
            assert reply[0] in (0, 503), reply
            await asyncio.sleep(0.2)
        ids.append(reply[1]["id"])


async def listed(balancer):
    jobs, page = [], {"has_more": True, "last_id": ""}
    while page["has_more"]:
        status, reply = await balancer.call("key-of-operator", f"/v1/jobs?limit=100&after={page['last_id']}")
        if status == 200:
            page = reply
            jobs += page["data"]
    return jobs


def file_of(job):
    return job["result"] and job["result"]["data"][0]["url"].partition("?")[0].rpartition("/")[2]


async def main(shop, receiver, total, announced):
    ids, kills, numbers, began = [], Counter(), iter(range(total)), time.monotonic()
    async with Balancer(shop.fronts) as balancer:
        killing = asyncio.create_task(kill_in_turn(shop, kills))
        await asyncio.gather(*(submit(balancer, numbers, receiver, ids) for _ in range(CLIENTS)))
        done, moved_at = 0, time.monotonic()
        while done < total and time.monotonic() - moved_at < PATIENCE_SECONDS:
            await asyncio.sleep(1)
            if len(announced) > done:
                done, moved_at = len(announced), time.monotonic()
        killing.cancel()
        seconds = time.monotonic() - began
        await asyncio.sleep(KILL_SECONDS)  # until the last victim is back
        jobs = await listed(balancer)
        usage = (await balancer.call("key-of-operator", f"/v1/usage?{WHOLE_RUN}"))[1]["data"]
    images, urls = Counter(), iter(job["result"]["data"][0]["url"] for job in jobs if job["result"])
    async with aiohttp.ClientSession() as session:

        async def download():
            for url in urls:
                async with session.get(url) as reply:
                    images[(await reply.read()).startswith(b"\x89PNG")] += 1

        await asyncio.gather(*(download() for _ in range(CLIENTS)))
    ((retaken,),) = query(shop, "SELECT count(*) FROM zimage_submissions WHERE strikes > 0")
    ((files,),) = query(shop, "SELECT count(*) FROM zimage_files")
    print(f"{len(set(ids)):,} jobs accepted, in {seconds:.0f} s with these kills: {dict(kills)}")
    print(f"Stored: {len(jobs):,}, by status {dict(Counter(job['status'] for job in jobs))}")
    print(f"Taken again after a crash: {retaken:,}. Images that no job has: {files - images[True]:,}")
    print(f"Images downloaded: {images[True]:,}. Counted in usage: {sum(row['images'] for row in usage):,}")
    print(f"Jobs with a verified webhook: {len(announced):,}, of {len(receiver.posts):,} webhooks")
    one_result = sum(announced[job["id"]] == {file_of(job)} for job in jobs if job["result"])
    print(f"Jobs whose webhooks all name their one stored image: {one_result:,}")
    assert {job["id"] for job in jobs} == set(ids)
    assert total == len(jobs) == one_result == images[True] == sum(row["images"] for row in usage)


if __name__ == "__main__":
    announced = defaultdict(set)

    def verify(post):
        job = Webhook(secret_of(post.path[1:])).verify(post.body, post.headers)["data"]
        announced[job["id"]].add(file_of(job))
        return 204, {}, None

    with Receiver(verify) as receiver, service(TENANTS, 4, 0.08, webhook_hosts="127.0.0.1") as shop:
        asyncio.run(main(shop, receiver, int(sys.argv[1]) if sys.argv[1:] else 10_000, announced))
