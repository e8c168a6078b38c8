"""The tenants' requests and jobs, through the `openai` client, and the checks of what they get."""

import asyncio
import base64
import io
import json
import random
import time
import uuid
from collections import Counter

import openai
from PIL import Image

from benchmarks.soak.files import CHECKPOINTS, LORAS, OWN_LORA, TENANTS
from benchmarks.support.shop import WHOLE_RUN

MODEL = "z-image-turbo"
SIZES = ["64x64", "96x64", "100x70", "128x128"]
JOB_SECONDS = 300


def png(mode, colour):
    file = io.BytesIO()
    Image.new(mode, (96, 80), colour).save(file, "png")
    return "picture.png", file.getvalue()


GENERATIONS = {
    "plain": {},
    "several": {"n": 3, "output_format": "jpeg"},
    "guided": {"guidance_scale": 3, "negative_prompt": "a square", "sampler": "euler_ancestral"},
    "batch": {"priority": "batch", "output_format": "webp"},
    "draft": {"coarse_steps": 2, "sampler": "dpmpp_2m", "scheduler": "beta", "variation_seed": 1},
    "upscale": {"upscale": 3},
    "control": {
        "control_image": base64.b64encode(png("RGB", "red")[1]).decode(),
        "control_preprocess": "canny",
    },
}
EDITS = {
    "edit": {},
    "inpaint": {},
    "extend": {"extend": json.dumps({"left": 32}), "mask_blur": 4, "size": "auto"},
}
KINDS = [*GENERATIONS, *EDITS, "stream", "abandoned", "job", "job", "upscaling job"]


class Traffic:
    def __init__(self, url, files, webhook_url):
        self.clients = {
            name: openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=f"key-of-{name}", max_retries=0)
            for name in TENANTS
        }
        self.files, self.webhook_url, self.chance = files, webhook_url, random.Random(0)
        self.counts, self.failures, self.latencies = Counter(), Counter(), []
        self.images, self.abandoned, self.jobs = Counter(), Counter(), set()

    async def ask(self, kind):
        tenant, model = self.chance.choice(TENANTS), self.chance.choice([MODEL] * 3 + CHECKPOINTS)
        loras = self.chance.sample([*LORAS, OWN_LORA], self.chance.choice([0, 1, 1, 3]))
        names = [self._known_as(tenant, name) for name in (model, *loras) if name != MODEL]
        began, new = time.monotonic(), self.files.not_yet_served(names)
        try:
            await self.request(tenant, kind, model, loras)
        except (openai.APIError, AssertionError, OSError) as error:
            no_source = began < self.files.s3_back_at and getattr(error, "code", None) == "unavailable"
            if no_source and (new or self.files.not_yet_served(names)):
                self.counts["503s for a new file while S3 was down"] += 1
            else:
                self.failures[f"{kind}: {error!r}"] += 1
                print(time.strftime("%T"), tenant, kind, model, loras, repr(error), flush=True)
        else:
            self.counts["jobs finished" if "job" in kind else "requests served"] += 1
            if "job" not in kind:
                self.latencies.append(time.monotonic() - began)

    async def request(self, tenant, kind, model, loras):
        fields = {"prompt": f"a red circle {self.chance.random()}", "model": model, "lora": loras}
        fields |= {"num_inference_steps": 4, "size": self.chance.choice(SIZES)}
        if kind == "upscaling job":
            fields |= GENERATIONS["upscale"]
        images = await (self._job(tenant, fields) if "job" in kind else self._direct(tenant, kind, fields))
        self.images[tenant] += len(images)
        for image in images:
            used = [
                image["settings"].get("model", MODEL),
                *(f"{each['name']}@{each['sha256']}" for each in image["loras"]),
            ]
            assert [each.partition("@")[0] for each in used] == [model, *loras], used
            for name, _, sha256 in (each.partition("@") for each in used if each != MODEL):
                assert sha256 in self.files.versions[self._known_as(tenant, name)], f"a wrong {name}"
                self.files.served.add(sha256)

    async def upload(self, tenant):
        file = self.files.new_lora(self._known_as(tenant, OWN_LORA))
        await self.clients[tenant].put(f"/loras/{OWN_LORA}", cast_to=object, content=file)

    async def check_usage(self):
        """An abandoned stream may have had its image before it closed."""
        for tenant in TENANTS:
            usage = await self._once_it_answers(self.clients[tenant].get, f"/usage?{WHOLE_RUN}")
            counted, delivered = sum(day["images"] for day in usage["data"]), self.images[tenant]
            self.counts[f"images of {tenant}, delivered"], self.counts[f"images of {tenant}, counted"] = (
                delivered,
                counted,
            )
            if not delivered <= counted <= delivered + self.abandoned[tenant]:
                self.failures[f"the usage of {tenant} is wrong"] += 1

    async def _direct(self, tenant, kind, fields):
        images, prompt = self.clients[tenant].images, fields.pop("prompt")
        if kind in ("stream", "abandoned"):
            async with await images.generate(
                prompt=prompt, stream=True, partial_images=2, extra_body=fields
            ) as events:
                self.abandoned[tenant] += kind == "abandoned"
                return [] if kind == "abandoned" else [[event async for event in events][-1].to_dict()]
        if kind in GENERATIONS:
            response = await images.generate(prompt=prompt, extra_body=fields | GENERATIONS[kind])
        else:
            mask = {"mask": png("L", 255)} if kind == "inpaint" else {}
            fields |= EDITS[kind]
            response = await images.edit(image=png("RGB", "blue"), prompt=prompt, extra_body=fields, **mask)
        return response.to_dict()["data"]

    async def _job(self, tenant, fields):
        client, body = self.clients[tenant], fields | {"webhook_url": self.webhook_url}
        options = {"headers": {"Idempotency-Key": uuid.uuid4().hex}}
        async with asyncio.timeout(JOB_SECONDS):
            job = await self._once_it_answers(client.post, "/jobs", body=body, options=options)
            self.jobs.add(job["id"])
            while job["status"] in ("queued", "running"):
                await asyncio.sleep(1)
                job = await self._once_it_answers(client.get, f"/jobs/{job['id']}")
        assert job["status"] == "succeeded", job["error"]
        return job["result"]["data"]

    async def _once_it_answers(self, method, path, **options):
        """These routes give a 503 while the database is down."""
        while True:
            try:
                return await method(path, cast_to=object, **options)
            except openai.APIStatusError as error:
                if error.status_code != 503:
                    raise
                await asyncio.sleep(1)

    @staticmethod
    def _known_as(tenant, name):
        return f"{tenant}/{name}" if name == OWN_LORA else name
