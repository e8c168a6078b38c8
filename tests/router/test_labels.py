"""The marks of each file that leaves a router, as Pillow, an XML parser and c2pa-python read them."""

import base64
import io
import json
import os
import subprocess
import time
from xml.etree import ElementTree

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID
from PIL import Image
from sd_parsers import ParserManager

from benchmarks.support.certificates import verified, write_signer
from benchmarks.support.processes import ZIMAGE, wait_for
from benchmarks.support.rig import GENERATIONS
from benchmarks.support.shop import OPERATOR, Customer, Shop, fetch
from zimage_core.errors import CannotStart, Unavailable, ZImageError
from zimage_core.exchange.embedded import embedded_texts
from zimage_core.sampling import settings_of
from zimage_core.spec import ImageSpec
from zimage_router.labels import Label, marked
from zimage_router.settings import RouterSettings
from zimage_router.signing import Signer

GENERATED = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
EDITED = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
PRODUCER, PROMPT = '星光 <&"> 工作室', "a private wish"
CHINESE = '雨中的苍鹭，"水墨" <b>&\n第二行 🪶'
SETTINGS = settings_of(ImageSpec(prompt=PROMPT, width=64, height=64, seed=1))
# sd-parsers caches its last image by id(), for the whole process. A freed image would pass its id() on.
PARSED_IMAGES = []


def saved(output_format, mode="RGB", **options):
    noise = Image.effect_noise((301, 67), 40)
    Image.merge(mode, [noise] * len(mode)).save(file := io.BytesIO(), output_format, **options)
    return file.getvalue()


def marks_of(file):
    """IPTC's source type, China's label and the settings."""
    info = Image.open(io.BytesIO(file)).info
    xmp = ElementTree.fromstring(info["xmp"])
    source_type = xmp.findtext(".//{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}DigitalSourceType")
    aigc = xmp.findtext(".//{http://www.tc260.org.cn/ns/AIGC/1.0/}AIGC", "null")
    record = info.get("zimage") or xmp.findtext(".//{urn:zimage:1}settings", "null")
    return source_type, json.loads(aigc), json.loads(record)


def read_by_sd_parsers(file):
    PARSED_IMAGES.append(image := Image.open(io.BytesIO(file)))
    return ParserManager().parse(image)


def holds(file, text):
    return text.encode() in file or text.encode("utf-16-be") in file


def check(file, output_format, source_type, image_id):
    """Returns the settings that the file holds."""
    state, manifest = verified(file, output_format)
    assert state == "Trusted"
    assert [each["data"]["actions"] for each in manifest["assertions"]] == [
        [{"action": "c2pa.created", "digitalSourceType": source_type}]
    ]
    found, aigc, settings = marks_of(file)
    assert (found, aigc["Label"], aigc["ContentProducer"], aigc["ProduceID"]) == (
        source_type,
        "1",
        PRODUCER,
        image_id,
    )
    assert holds(file, PROMPT) == bool(settings)
    return settings


@pytest.mark.parametrize(
    ("output_format", "options"),
    [
        ("png", {}),
        ("jpeg", {}),
        ("jpeg", {"progressive": True, "exif": Image.Exif(), "xmp": b"<earlier/>"}),
        ("webp", {}),
        ("webp", {"mode": "RGBA", "xmp": b"<earlier />"}),
        ("webp", {"lossless": True}),
        ("webp", {"lossless": True, "mode": "RGBA"}),
    ],
)
def test_a_mark_replaces_the_last_and_keeps_the_encoded_pixels(output_format, options):
    plain = saved(output_format, **options)
    once = marked(plain, Label("first", False, SETTINGS), "earlier")
    assert marks_of(once)[2] == SETTINGS
    twice = marked(once, Label("second", True, None), None)
    assert marks_of(twice) == (EDITED, None, None)
    assert b"earlier" not in twice
    assert not holds(twice, PROMPT)
    before, after = (Image.open(io.BytesIO(file)) for file in (plain, twice))
    assert (after.mode, after.size, after.tobytes()) == (before.mode, before.size, before.tobytes())
    assert plain[-1000:-100] in twice


@pytest.mark.parametrize(
    "file", [b"", b"GIF89a", *(saved(kind)[:16] for kind in ("png", "jpeg", "webp"))], ids=range(5)
)
def test_what_cannot_be_marked_is_not_passed_on(file):
    with pytest.raises(ZImageError, match="cannot be labelled"):
        marked(file, Label("a", False, None), None)


@pytest.mark.parametrize(
    "make_key",
    [
        lambda: ec.generate_private_key(ec.SECP384R1()),
        lambda: rsa.generate_private_key(65537, 2048),
        ed25519.Ed25519PrivateKey.generate,
    ],
)
async def test_each_kind_of_key_signs_and_a_changed_file_is_noticed(tmp_path, make_key):
    signed = await Signer(*write_signer(tmp_path, key=make_key()).values()).sign(saved("jpeg"), GENERATED)
    assert verified(signed, "jpeg")[0] == "Trusted"
    assert verified(signed[:-9] + bytes([signed[-9] ^ 1]) + signed[-8:], "jpeg")[0] == "Invalid"


def test_a_signer_that_cannot_work_stops_the_start(tmp_path):
    def refusal(cert, key):
        with pytest.raises(CannotStart) as refused:
            Signer(cert, key)
        return refused.value.message

    assert "not valid at time of signing" in refusal(*write_signer(tmp_path, seconds=-60).values())
    cert, key = write_signer(tmp_path, usage=ExtendedKeyUsageOID.SERVER_AUTH).values()
    assert "needs the key usages" in refusal(cert, key)
    assert "--c2pa-cert is not a certificate" in refusal(key, cert)
    assert "--c2pa-key is not a private key" in refusal(cert, cert)
    assert "No such file" in refusal(cert, tmp_path / "missing")
    other = key.rename(tmp_path / "other")
    assert "is not the key of" in refusal(write_signer(tmp_path)["c2pa_cert"], other)
    with pytest.raises(ValueError, match="give both"):
        RouterSettings(c2pa_cert=cert)


async def test_an_expired_certificate_gives_no_unsigned_image(tmp_path):
    signer = Signer(*write_signer(tmp_path, seconds=3).values())
    time.sleep(4)
    with pytest.raises(Unavailable, match="expired"):
        await signer.sign(saved("png"), GENERATED)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("shop")) as shop:
        shop.write_tenants(acme={})
        shop.gpus = shop.workers(1)
        options = {"data_dir": shop.folder / "data", "aigc_producer": PRODUCER, **write_signer(shop.folder)}
        [shop.front] = shop.routers(1, shop.gpus, **options)
        yield shop


def test_a_router_without_options_writes_the_iptc_mark(shop):
    [router] = shop.routers(1, shop.gpus)
    [image] = Customer(router, "acme").generate(PROMPT, size="64x64").images
    assert marks_of(base64.b64decode(image["b64_json"])) == (GENERATED, None, None)
    router.kill()


@pytest.mark.parametrize("output_format", ["png", "jpeg", "webp"])
def test_every_way_out_is_marked_and_signed_and_hides_a_tenants_prompt(shop, output_format):
    acme = Customer(shop.front, "acme")
    body = {"prompt": PROMPT, "size": "64x64", "output_format": output_format}

    def send(path=GENERATIONS, accept="*/*", **fields):
        return acme.send("POST", path, body | fields, x_request_id="order-7", accept=accept)

    files = [(base64.b64decode(send(n=2).images[1]["b64_json"]), GENERATED, "order-7-1")]
    files.append((send(accept=f"image/{output_format}").content, GENERATED, "order-7-0"))
    files.append((fetch(send(response_format="url").images[0]["url"])[1], GENERATED, "order-7-0"))
    lines = send(stream=True, partial_images=2).content.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    assert len(events) == 3
    assert events[-1]["settings"]["prompt"] == PROMPT
    files += [(base64.b64decode(event["b64_json"]), GENERATED, "order-7-0") for event in events]
    picture = f"data:image/png;base64,{base64.b64encode(saved('png')).decode()}"
    [edit] = send("/v1/images/edits", images=[{"image_url": picture}]).images
    files.append((base64.b64decode(edit["b64_json"]), EDITED, "order-7-0"))
    job = acme.ended(acme.submit(**body))
    files.append((fetch(job["result"]["data"][0]["url"])[1], GENERATED, f"{job['id']}-0"))
    for file, source_type, image_id in files:
        assert check(file, output_format, source_type, image_id) is None
    wait_for(lambda: shop.front.metric("zimage_router_buffer_bytes") == 0)


@pytest.mark.parametrize(
    ("name", "asked", "embedded"), [("acme", True, True), (OPERATOR, None, True), (OPERATOR, False, False)]
)
def test_a_request_chooses_whether_its_file_holds_the_settings(shop, tmp_path, name, asked, embedded):
    customer, fields = Customer(shop.front, name), {"size": "64x64", "seed": 1, "embed_settings": asked}
    reply = customer.generate(PROMPT, **fields)
    [image], job = reply.images, customer.ended(customer.submit(PROMPT, **fields))
    expected = image["settings"] if embedded else None
    assert (
        check(base64.b64decode(image["b64_json"]), "png", GENERATED, f"{reply.headers['x-request-id']}-0")
        == expected
    )
    assert check(fetch(job["result"]["data"][0]["url"])[1], "png", GENERATED, f"{job['id']}-0") == expected


@pytest.mark.parametrize("output_format", ["png", "jpeg", "webp"])
def test_other_tools_read_the_settings_of_every_kind_of_image(shop, output_format):
    operator = Customer(shop.front, OPERATOR)
    prompt, mask = f"{PROMPT} {CHINESE}", Image.new("L", (301, 67))
    mask.paste(255, (100, 20, 140, 50))
    mask.save(mask_file := io.BytesIO(), "png")
    image, mask = (base64.b64encode(file).decode() for file in (saved("png"), mask_file.getvalue()))
    body = {
        "prompt": prompt,
        "negative_prompt": "模糊",
        "seed": 7,
        "true_cfg_scale": 2.5,
        "sampler": "dpmpp_2m",
    }
    kinds = {
        ("Size", "64x64"): {"size": "64x64"},
        ("Hires upscale", "2"): {"size": "64x64", "upscale": 2},
        ("Masked area padding", "8"): {"image": image, "mask": mask, "mask_padding": 8},
    }
    for (label, value), fields in kinds.items():
        path, source_type = ("/v1/images/edits", EDITED) if "image" in fields else (GENERATIONS, GENERATED)
        fields = body | fields | {"output_format": output_format}
        [result] = operator.send("POST", path, fields, x_request_id="order-8").images
        file = base64.b64decode(result["b64_json"])
        assert check(file, output_format, source_type, "order-8-0") == result["settings"]
        read = read_by_sd_parsers(file)
        assert (read.full_prompt, read.full_negative_prompt, read.metadata[label]) == (prompt, "模糊", value)
        [sampler] = read.samplers
        assert (sampler.name, sampler.model.name) == ("DPM++ 2M", "z-image-turbo")
        assert sampler.parameters == {"steps": "8", "scheduler": "Simple", "cfg_scale": "2.5", "seed": "7"}
        found = operator.send("POST", "/v1/settings", {"image": result["b64_json"]}).json
        assert found == {"settings": result["settings"], "unused": [], "source": "zimage"}


@pytest.mark.parametrize("output_format", ["png", "jpeg", "webp"])
@pytest.mark.parametrize(
    ("prompt", "in_a_jpeg"),
    [
        ("\0\x1b\uffff]]>\r\x85&#x80;", ["zimage", "parameters"]),
        ("鹭" * 30_000, ["parameters"]),
        ("🪶" * 32_000, []),
    ],
    ids=range(3),
)
def test_no_prompt_damages_a_file(output_format, prompt, in_a_jpeg):
    settings = SETTINGS | {"prompt": prompt}
    file = marked(saved(output_format), Label("a", False, settings), PRODUCER)
    Image.open(io.BytesIO(file)).load()
    texts = embedded_texts(file)
    assert [*texts] == (in_a_jpeg if output_format == "jpeg" else ["zimage", "parameters"])
    assert marks_of(file)[0] == GENERATED
    assert (
        marks_of(file)[2]
        == json.loads(texts.get("zimage", "null"))
        == (("zimage" in texts and settings) or None)
    )


def test_the_command_and_a_prompt_file_choose_too(shop, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,Embed settings,filename\none,,one.png\ntwo,FALSE,two.png\n")
    command = [*ZIMAGE, "generate", "--prompts=rows.csv", "-o.", "--size=64x64", "--embed-settings"]
    env = os.environ | {"ZIMAGE_API_KEY": "key-of-acme", "ZIMAGE_URL": shop.front.url}
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert marks_of((tmp_path / "one.png").read_bytes())[2]["prompt"] == "one"
    assert marks_of((tmp_path / "two.png").read_bytes())[2] is None


def test_a_renewed_certificate_needs_no_restart(shop):
    def signer():
        [image] = Customer(shop.front, "acme").generate(size="64x64").images
        return verified(base64.b64decode(image["b64_json"]), "png")[1]["signature_info"]["common_name"]

    assert signer() == "Studio"
    write_signer(shop.folder, "Renewed", seconds=9 * 86400)
    wait_for(lambda: signer() == "Renewed")
    assert shop.front.metric("zimage_router_c2pa_expiry_timestamp_seconds") > time.time() + 8 * 86400
