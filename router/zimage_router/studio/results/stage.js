// The large picture: a welcome, a request under way, or a finished picture with its facts.

import { byId, fileTag, setFile, tag } from "../common/dom.js";
import { t } from "../common/language.js";
import { splitPin } from "../form/pins.js";
import { sidesOf } from "../painting/images.js";
import { explainWarning, nameOf } from "../server/explain.js";
import { forScreen } from "./copies.js";
import { countUnstored, isStored, settingsOf } from "./pictures.js";
import { sizeOf } from "./png.js";

const FACTS = [
  "seed",
  "variation_seed",
  "num_inference_steps",
  "coarse_steps",
  "guidance_scale",
  "true_cfg_scale",
  "flow_shift",
  "strength",
  "control_scale",
];
const USUAL = ["euler", "simple"];
const [stage, image] = [byId("stage"), byId("picture")];
let shown = null;
let turn = 0;
let isDrawing = false;
let inImage = null; // the preview, or the id of the picture

/** `{picture, settings, size}` of the selected picture, or null. */
export const shownPicture = () => shown;

/** Calls `show` with the same, whenever the picture or the language changes. */
export const onShown = (show) => addEventListener("shown", () => show(shown));

export async function setPicture(picture) {
  const mine = ++turn;
  const [settings, size] = picture ? await Promise.all([settingsOf(picture), sizeOf(picture.file)]) : [];
  if (mine !== turn) return;
  shown = picture ? { picture, settings, size } : null;
  if (!isDrawing) showSelected();
}

export function showSelected() {
  isDrawing = false;
  stage.dataset.state = shown ? "done" : "empty";
  if (shown) showDetails(shown);
  else showImage(null);
  dispatchEvent(new Event("shown"));
}

function showDetails({ picture, settings, size }) {
  showImage(picture.id, size, (isWanted) => forScreen(picture, isWanted));
  image.alt = byId("caption").textContent = settings.prompt ?? "";
  const seconds = tag(t("seconds", { seconds: Math.round(picture.seconds * 10) / 10 }));
  byId("facts").replaceChildren(...facts(settings, size), seconds);
  // The page itself asks for the previews, so the user can do nothing about that warning.
  const warnings = picture.warnings.filter((text) => !text.startsWith("partial_images")).map(explainWarning);
  const distinct = new Map(warnings.map((warning) => [warning.textContent, warning]));
  const storage = isStored(picture) ? countUnstored() && t("othersNotKept") : t("notKept");
  byId("warnings").replaceChildren(...distinct.values(), storage || "");
}

function facts(settings, size) {
  const { model, lora = [], sampler, scheduler, upscale } = settings;
  const files = [model && splitPin(model).name, ...lora.map(({ name, scale }) => `${splitPin(name).name} ${scale}`)];
  const values = { ...settings, strength: Number(settings.strength?.toFixed?.(3)) };
  const numbers = FACTS.filter((name) => values[name]).map((name) => `${nameOf(name)} ${values[name]}`);
  const methods = [sampler, scheduler].filter((name) => !USUAL.includes(name));
  return [
    ...files.filter(Boolean).map(fileTag),
    ...[size.join(" × "), upscale && t("upscaledBy", { upscale }), ...numbers, ...methods].filter(Boolean).map(tag),
  ];
}

/** Without a share, the bar only shows that something is happening. */
export function showActivity(message, share, preview) {
  isDrawing = true;
  stage.dataset.state = preview ? "preview" : "waiting";
  if (preview) showImage(preview, sidesOf(preview.size), async () => preview.file);
  byId("activity").replaceChildren(...message);
  if (share) byId("progress").value = share;
  else byId("progress").removeAttribute("value");
}

/** The image before it stays, dimmed, until the file is ready. */
async function showImage(what, size, readFile) {
  if (what === inImage) return;
  inImage = what;
  image.ariaBusy = true;
  const file = await readFile?.(() => what === inImage);
  if (what !== inImage) return;
  image.ariaBusy = null;
  setFile(image, file);
  if (!file) return;
  image.style.setProperty("--ratio", size[0] / size[1]);
  image.style.setProperty("--width", `${size[0]}px`);
}

addEventListener("translated", () => isDrawing || showSelected());
