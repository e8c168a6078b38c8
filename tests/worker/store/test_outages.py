"""A bucket, a folder or a disk that hangs, and errors that nobody expected."""

import asyncio
import math
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support.lora_files import lora_bytes
from benchmarks.support.processes import running, wait_for
from tests.relay import Relay
from tests.worker.store.nodes import Node, hashes, in_background, until
from zimage_core import s3
from zimage_core.errors import Unavailable
from zimage_core.settings import ServerSettings
from zimage_core.sources import catalogue as catalogue_module
from zimage_core.sources import listing
from zimage_core.sources.catalogue import Catalogue
from zimage_core.sources.finetunes import LoraSource, open_source
from zimage_core.sources.kinds import LORAS
from zimage_core.sources.names import as_stored
from zimage_core.spec import FinetuneVersion
from zimage_worker.store import background, library
from zimage_worker.store.node_store import Store
from zimage_worker.store.sync import Sync

A, B = lora_bytes(seed=0), lora_bytes(seed=1)


@pytest.fixture
def relay(bucket, monkeypatch):
    """Stands between the code and the bucket."""
    bucket.put("a.safetensors", A)
    bucket.put("b.safetensors", B)
    with Relay(bucket.server.port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield relay


@pytest.fixture
def hang():
    """A function that blocks until the test ends. `hang.calls` has the arguments of each call."""
    over = threading.Event()

    def hang(*arguments):
        hang.calls.append(arguments)
        over.wait(120)

    hang.calls = []
    yield hang
    over.set()


@pytest.fixture(autouse=True)
async def _no_default_pool():
    class Forbidden(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            used.append(function)
            return super().submit(function, *arguments)

    used = []
    asyncio.get_running_loop().set_default_executor(Forbidden())
    yield
    assert used == []


def without_waiting(coroutine):
    """The result of a coroutine that must not suspend."""
    with pytest.raises(StopIteration) as stop:
        coroutine.send(None)
    return stop.value.value


def catalogue_of(place):
    return Catalogue(ServerSettings(loras=place.uri, lora_poll_seconds=0.1), LORAS)


async def failures(calls):
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {Unavailable}
    return " ".join(map(str, outcomes))


async def test_a_router_serves_listed_loras_while_s3_is_silent(bucket, relay, monkeypatch):
    catalogue = catalogue_of(bucket)
    await catalogue.refresh()
    began = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(listing, "REQUEST_SECONDS", 0.2)
        relay.silent = True
        assert "did not answer" in await failures(catalogue.resolve(f"new-{n}") for n in range(500))
    assert without_waiting(catalogue.resolve("a")).size == len(A)
    with pytest.raises(Unavailable, match="did not answer"):
        catalogue.resolve("another").send(None)
    assert len(relay.swallowed) <= (listing.LOOK_UPS_A_SECOND + 1) * math.ceil(time.monotonic() - began)


async def test_a_router_that_starts_while_s3_is_silent_uses_stored_loras(bucket, relay, monkeypatch):
    relay.silent = True
    catalogue = catalogue_of(bucket)
    with monkeypatch.context() as patch:
        patch.setattr(listing, "REQUEST_SECONDS", 0.2)
        assert await catalogue.resolve("a") == as_stored("a")
    assert without_waiting(catalogue.resolve("b")) == as_stored("b")
    relay.silent = False
    await catalogue.refresh()
    bucket.put("new.safetensors", B)
    assert (await catalogue.resolve("new")).size == len(B)


async def test_a_listed_lora_whose_header_cannot_be_read_is_left_to_the_worker(folder, monkeypatch, hang):
    folder.put("a.safetensors", A)
    monkeypatch.setattr(listing, "REQUEST_SECONDS", 0.2)
    monkeypatch.setattr(catalogue_module, "inspect_lora", hang)
    catalogue = catalogue_of(folder)
    async with in_background(catalogue.follow()):
        await until(lambda: hang.calls)
        assert await catalogue.resolve("a") == open_source(folder.uri, LORAS).find("a")
        with pytest.raises(Unavailable):
            await catalogue.resolve("a", fresh=True)


async def test_a_worker_serves_cached_loras_and_sends_one_probe_while_s3_is_silent(
    bucket, relay, tmp_path, monkeypatch
):
    monkeypatch.setattr(s3, "READ_SECONDS", 2)
    node = Node(bucket, tmp_path)
    a, b = node.source.find("a"), node.source.find("b")
    await node.get(a)
    node.restart()
    relay.silent = True
    cold = [FinetuneVersion(name=f"cold-{n}", etag="1", size=99) for n in range(10)]
    waiting = asyncio.create_task(failures(map(node.get, cold)))
    await until(lambda: relay.swallowed)
    assert (await node.get(a), await node.get(a), await node.get(as_stored("a"))) == (A, A, A)
    await waiting
    relay.swallowed.clear()
    assert "does not answer" in await failures(map(node.get, cold))
    assert len({request.split()[1] for request in relay.swallowed}) == 1
    relay.silent = False
    assert await node.get(b) == B


async def test_calls_to_a_hung_folder_do_not_pile_up(folder, tmp_path, monkeypatch, hang):
    folder.put("a.safetensors", A)
    node = Node(folder, tmp_path)
    a = node.source.find("a")
    await node.get(a)
    node.restart()
    monkeypatch.setattr(library, "fetch", hang)
    with monkeypatch.context() as patch:
        patch.setattr(node.library, "_seconds_for", lambda size: 0.05)  # the disk keeps its usual time
        for batch in range(4):
            cold = (FinetuneVersion(name=f"{batch}-{n}", etag="1", size=99) for n in range(100))
            errors = await failures(map(node.get, cold))
    assert "too many calls" in errors
    assert len(hang.calls) == 16
    assert await node.get(a) == A


async def test_a_hung_disk_spares_the_loras_in_memory_and_is_not_taken_for_corruption(
    folder, tmp_path, monkeypatch, hang
):
    folder.put("a.safetensors", A)
    folder.put("b.safetensors", B)
    await Node(folder, tmp_path).get("b")
    node = Node(folder, tmp_path)
    await node.get("a")
    monkeypatch.setattr(Store, "touch", hang)
    monkeypatch.setattr("zimage_worker.store.node_store.Blob.is_intact", hang)
    monkeypatch.setattr(library, "LOAD_SECONDS", 0.2)
    for _ in range(400):
        assert await node.get("a") == A
    with pytest.raises(Unavailable, match="disk did not answer"):
        await node.get("b")
    assert node.files("blobs") == hashes(A, B)


STUCK = """
import asyncio, pathlib, signal, sys, types
from tests.worker.store.nodes import Node
from zimage_core.sources.catalogue import Catalogue
from zimage_core.sources.kinds import LORAS
from zimage_core.sources.names import as_stored
async def main():
    node = Node(types.SimpleNamespace(uri=sys.argv[1]), pathlib.Path(sys.argv[2]))
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    calls = asyncio.gather(Catalogue(node.settings, LORAS).follow(), node.get(as_stored("a")))
    await stop.wait()
import zimage_core.s3
zimage_core.s3.READ_SECONDS = 3600
asyncio.run(main())
"""


async def test_stuck_calls_do_not_keep_a_process_from_exiting(bucket, relay, tmp_path, request):
    relay.silent = True
    with running([sys.executable, "-c", STUCK, bucket.uri, tmp_path], cwd=request.config.rootpath) as process:
        wait_for(lambda: len(relay.swallowed) == 2)
        process.terminate()
        assert process.wait(30) == 0


def failing_once(function):
    errors = [RuntimeError("unexpected")]

    def call(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return call


@pytest.mark.parametrize(("owner", "name"), [(LoraSource, "list"), (catalogue_module, "inspect_lora")])
async def test_an_unexpected_error_does_not_end_the_catalogue(owner, name, folder, monkeypatch, caplog):
    folder.put("a.safetensors", A)
    monkeypatch.setattr(owner, name, failing_once(getattr(owner, name)))
    catalogue = catalogue_of(folder)
    following = asyncio.create_task(catalogue.follow())

    async def listed_or_ended():
        return following.done() or await catalogue.entries()

    await until(listed_or_ended)
    assert following.cancel()
    assert "unexpected" in caplog.text


async def test_an_unexpected_error_does_not_end_the_sync_process(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Sync, "run_round", failing_once(Sync.run_round))
    following = asyncio.create_task(background._follow(Node(folder, tmp_path).settings, LORAS))
    lines = []
    await until(lambda: lines.extend(capsys.readouterr().out.splitlines()) or lines[1:] or following.done())
    assert following.cancel()
    assert ["unexpected" in line for line in lines[:2]] == [True, False]


async def test_a_stray_line_from_the_sync_process_does_not_end_the_worker(folder, tmp_path, monkeypatch):
    started, popen = [], subprocess.Popen

    def start(command, **options):
        started.append(command)
        return popen(["sh", "-c", "echo a warning; cat >" + os.devnull], **options)

    monkeypatch.setattr(subprocess, "Popen", start)
    syncing = asyncio.create_task(Node(folder, tmp_path).library.sync_forever())
    await until(lambda: started[1:] or syncing.done())
    assert syncing.cancel()
