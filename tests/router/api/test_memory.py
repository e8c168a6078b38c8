"""One budget holds the bytes of bodies, edits and unsent images, and the key with the most is refused."""

import json
import re
import select
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support.fleet import Fleet
from benchmarks.support.misbehaving import (
    EDITS,
    FORM,
    connect,
    form,
    generation,
    head,
    plain_image,
    stalled_upload,
)
from benchmarks.support.processes import wait_for
from benchmarks.support.rig import Call, bearer, client_of, generate, start, wait_until_queued
from zimage_router.memory_budget import READER_LAG_SECONDS

MIB = 2**20
LARGE = {"prompt": "noise", "size": "2048x2048", "num_inference_steps": 1}  # 12 MiB for each image


def buffered(router):
    return router.metric("zimage_router_buffer_bytes")


def edit(router, key, side, **fields):
    body = form(plain_image(side), **{"prompt": key, "num_inference_steps": 1, **fields})
    return Call(router, "POST", EDITS, body, {"Content-Type": FORM, **bearer(key)})


def answered(connections):
    return [connection.recv(12, 2)[-3:] for connection in select.select(connections, [], [], 0)[0]]


def slow_worker(rig):
    """Half a second for a LARGE image. A faster one could draw it all before the reader counts as behind."""
    return Fleet.workers(rig, 1, STAND_IN_STEP_SECONDS=0.002)


def test_a_stream_that_is_not_read_stops_the_drawing_and_is_dropped(rig):
    router = rig.router(slow_worker(rig), client_timeout_seconds=8)
    with connect(router.settings["port"], generation(**LARGE, n=10, stream=True)):
        wait_for(lambda: router.metric("zimage_http_closed_connections_total", reason="not_reading") == 1)
        assert 0 < router.metric("zimage_router_images_total") < 10
        wait_for(lambda: buffered(router) == router.metric("zimage_router_waiting_images") == 0)
    assert "Traceback" not in router.log.read_text()


def test_a_reader_that_is_behind_holds_up_nobody_and_still_gets_every_image(rig):
    router = rig.router(slow_worker(rig), api_keys="slow,other", queue_seconds=10**6)
    call = start(router, headers=bearer("slow"), **LARGE, n=10, stream=True)

    def drawing_waits():
        return buffered(router) > 16 * MIB and not router.metric("zimage_router_in_flight_images")

    wait_for(drawing_waits)
    assert generate(router, headers=bearer("other")).status == 200
    assert router.metric("zimage_router_waiting_images") > 0
    assert call.reply().content.count(b"event: image_generation.completed") == 10


def test_previews_are_skipped_for_a_reader_that_is_behind_and_it_is_told(rig):
    router = rig.router(slow_worker(rig))
    fields = {**LARGE, "size": "1024x1024", "num_inference_steps": 61, "partial_images": 60}
    call = start(router, **fields, stream=True)
    wait_for(lambda: router.metric("zimage_router_images_total") == 1)
    events = [json.loads(line[5:]) for line in call.reply().content.splitlines() if line.startswith(b"data:")]
    *previews, final = events
    assert final["warnings"] == [
        f"The client read too slowly, so {60 - len(previews)} previews were skipped."
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_images_that_are_not_read_give_way_to_another_key(rig, stream):
    router = rig.router(rig.workers(1), api_keys="greedy,other", buffer_size="24MiB")
    with connect(router.settings["port"], generation("greedy", **LARGE, stream=stream)):
        wait_for(lambda: buffered(router) > 16 * MIB)
        time.sleep(READER_LAG_SECONDS + 0.2)
        assert edit(router, "other", 1800).reply().status == 200
        assert router.metric("zimage_router_requests_total", status="429") == 1
    assert buffered(router) == 0
    assert '"level":"error"' not in router.log.read_text()


def test_many_keys_get_all_their_images_through_a_buffer_that_holds_few(rig):
    keys = [f"key-{number}" for number in range(16)]
    router = rig.router(rig.workers(1), api_keys=",".join(keys), buffer_size="8MiB", queue_seconds=10**4)
    held = rig.hold(router, headers=bearer(keys[0]))
    fields = {"size": "256x256", "num_inference_steps": 1, "n": 6}  # 1.5 MiB for each request
    calls = [start(router, "noise", bearer(key), **fields) for key in keys]
    wait_until_queued(router, 6 * 16)
    rig.release()
    with ThreadPoolExecutor(len(calls)) as threads:
        assert [len(reply.images) for reply in threads.map(Call.reply, calls)] == [6] * 16
    assert (held.reply().status, len(rig.drawn("noise"))) == (200, 6 * 16)


def test_a_key_that_reads_slowly_waits_and_loses_no_image(rig):
    router = rig.router(rig.workers(1), api_keys="slow,other", buffer_size="40MiB", queue_seconds=10**6)
    calls = [start(router, headers=bearer("slow"), **LARGE)]
    wait_for(lambda: buffered(router) > 16 * MIB)
    calls += [start(router, headers=bearer("slow"), **LARGE) for _ in range(3)]
    wait_until_queued(router, 3)
    assert generate(router, headers=bearer("other")).status == 200
    assert len(rig.drawn("noise")) == 1
    with ThreadPoolExecutor(len(calls)) as threads:
        assert [reply.status for reply in threads.map(Call.reply, calls)] == [200] * 4


def test_stalled_uploads_stay_within_the_budget_and_give_way_to_another_key(rig):
    router = rig.router(rig.workers(1), api_keys="greedy,other", buffer_size="32MiB")
    uploads = []
    for count in range(1, 9):
        uploads.append(connect(router.settings["port"], stalled_upload("greedy", 10 * MIB)))
        wait_for(lambda count=count: (len(answered(uploads)), buffered(router)) == held_after(count))
    assert answered(uploads) == [b"429"] * 5
    assert edit(router, "other", 1024).reply().status == 200
    assert answered(uploads) == [b"429"] * 6
    for upload in uploads:
        upload.close()
    wait_for(lambda: buffered(router) == 0)


def held_after(uploads):
    return max(0, uploads - 3), min(uploads, 3) * 10 * MIB


def test_a_body_that_trickles_in_has_a_deadline(rig):
    router = rig.router([], body_seconds=1)
    with connect(router.settings["port"], head(EDITS, 10**6, kind=FORM)) as upload:
        wait_for(lambda: upload.send(b"x") and answered([upload]))
        assert answered([upload]) == [b"408"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_key_with_the_most_queued_edits_is_the_one_refused(rig, stream):
    router = rig.router(rig.workers(1), api_keys="greedy,other", buffer_size="10MiB")
    held = rig.hold(router, headers=bearer("other"))
    queued = [edit(router, "greedy", 1024, priority="batch", stream=stream) for _ in range(3)]
    wait_until_queued(router, 3)
    if stream:
        wait_for(lambda: len(answered([call.connection.sock for call in queued])) == 3)
    refused = edit(router, "greedy", 1024, priority="batch").reply()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "5")
    assert "--buffer-size" in refused.error["message"]
    normal = edit(router, "other", 1024)
    wait_for(lambda: router.metric("zimage_router_requests_total", status="429") == 2)
    rig.release()
    assert held.reply().status == normal.reply().status == 200
    assert sorted(b"--buffer-size" in call.reply().content for call in queued) == [False, False, True]


def test_the_largest_response_fits_the_default_budget(router):
    assert len(client_of(router).images.generate(prompt="noise", n=10, extra_body=LARGE).data) == 10
    assert buffered(router) == 0


# Without the GC, only what has no reference cycle is freed. SIGUSR1 logs how many edits are still in memory.
ROUTER_WITHOUT_GC = """
import gc, signal
from zimage_cli.main import main
from zimage_core.spec import Edit

gc.disable()
count = lambda *_: print("edits:", sum(type(o) is Edit for o in gc.get_objects()), flush=True)
signal.signal(signal.SIGUSR1, count)
main()
"""


def test_an_edit_is_freed_at_once_however_its_request_ends(rig):
    command = [sys.executable, "-c", ROUTER_WITHOUT_GC, "router"]
    router = rig.router(rig.workers(1), command=command, queue_seconds=2)

    def edits_in_memory():
        printed = router.log.read_text().count("edits:")
        router.process.send_signal(signal.SIGUSR1)
        return int(wait_for(lambda: re.findall(r"edits: (\d+)\n", router.log.read_text())[printed:])[0])

    for stream in (False, True):
        for prompt in ("served", "too long", "not finite"):
            edit(router, "none", 64, prompt=prompt, stream=stream).reply()
    held = rig.hold(router)
    leaving, late = ([edit(router, "none", 64, stream=stream) for stream in (False, True)] for _ in range(2))
    wait_until_queued(router, 4)
    assert edits_in_memory() > 0
    for call in leaving:
        call.leave()
    assert [call.reply().status for call in late] == [429, 429]
    held.leave()
    wait_for(lambda: edits_in_memory() == 0, seconds=10)
