// Size presets. They follow the model's own size, so that the demo model is not asked for a megapixel.

import { byId, h } from "../common/dom.js";
import { say, t } from "../common/language.js";
import { areaOf, keptShares, LEAST_SIDE, MOST_PIXELS, MOST_SIDE } from "../painting/images.js";
import { server, watchFor } from "../server/state.js";

const PRESETS = {
  "1:1": [1024, 1024],
  "4:3": [1152, 896],
  "3:4": [896, 1152],
  "16:9": [1344, 768],
  "9:16": [768, 1344],
};
const [width, height] = [byId("width"), byId("height")];
let choice = "1:1"; // a preset, "original", or "WxH", which stays as it is on any model
let originalSize = null;
let lastValid = PRESETS["1:1"];

export const sizeChoice = () => choice;

/** The width and height, or the last that made sense while the user types others. */
export const currentSize = () => lastValid;

export const crops = (drawing) => Math.min(...keptShares(drawing.size, lastValid)) < 0.99;

/** The most pixels that the model draws well at once. The demo model knows only its own size. */
export const mostPixels = () => (server.model?.demo ? server.model.default_side ** 2 : MOST_PIXELS);

export function requestedSize() {
  const modelsOwn = choice === "1:1" && !server.model && !originalSize; // which no worker has told yet
  return modelsOwn ? "auto" : `${width.value}x${height.value}`;
}

export function chooseSize(size) {
  const isOriginal = ["auto", "original", originalSize?.join("x")].includes(size);
  choice = isOriginal ? (originalSize ? "original" : "1:1") : size;
  showSize();
}

/** The size that Same stands for, or null if there is no picture to start from. */
export function offerOriginal(size) {
  if (String(size) === String(originalSize)) return;
  originalSize = size;
  if (!size && choice === "original") choice = "1:1";
  showSize();
}

function dimensions(name) {
  if (name === "original") return originalSize ?? [1, 1];
  const scale = (server.model?.default_side ?? 1024) / 1024;
  return PRESETS[name]?.map((side) => Math.round((side * scale) / 16) * 16) ?? name.split("x");
}

function showSize() {
  const focused = [width, height].find((box) => box === document.activeElement);
  const before = focused?.value;
  [width.value, height.value] = dimensions(choice);
  if (focused?.value !== before) focused.select(); // or what the user types next is added to the new number
  showChoice();
}

/** A new valid size is announced as a `sized` event. A picture's own size may be past the usual limits. */
function showChoice() {
  const size = [width.valueAsNumber, height.valueAsNumber];
  const isOriginal = choice === "original";
  for (const radio of byId("presets").querySelectorAll("input")) {
    const [across, down] = dimensions(radio.value);
    const isTyped = choice === `${across}x${down}` && radio.value !== "original";
    radio.checked = radio.value === choice || isTyped;
    radio.parentNode.hidden = radio.value === "original" && !originalSize;
    radio.nextSibling.style.setProperty("--ratio", Math.sqrt(Math.min(Math.max(across / down, 0.5), 2)));
  }
  for (const box of [width, height]) Object.assign(box, { min: LEAST_SIDE, max: isOriginal ? "" : MOST_SIDE });
  height.setCustomValidity(!isOriginal && areaOf(size) > MOST_PIXELS ? t("error.invalid_request.size") : "");
  if (!width.validity.valid || !height.validity.valid || size.join() === lastValid.join()) return;
  lastValid = size;
  dispatchEvent(new Event("sized"));
}

function preset(name) {
  const radio = h("input", { type: "radio", name: "preset", value: name, oninput: () => chooseSize(name) });
  const label = name === "original" ? say(name) : name;
  return h("label", {}, radio, h("i", {}), label);
}

byId("presets").append(...["original", ...Object.keys(PRESETS)].map(preset));
width.oninput = height.oninput = () => {
  choice = `${width.value}x${height.value}`;
  showChoice();
};
watchFor(() => server.model?.default_side, showSize);
