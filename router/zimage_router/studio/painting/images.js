// Opens, crops and saves pictures, so that the server gets the pixels that the page shows.
//
// A drawing's `file` is a PNG that the model can draw whole. If the picture is larger, `original` is its
// `{file, size, showable}`. An edit that keeps the picture's own size sends that file.

import { h } from "../common/dom.js";
import { say } from "../common/language.js";
import { toast } from "../common/toasts.js";
import { asForm, call, Failure } from "../server/api.js";
import { explainFailure } from "../server/explain.js";
import { maskOf, painted, SKETCH_INK } from "./strokes.js";

// The API's limits: on what is drawn whole, and on a file.
export const [LEAST_SIDE, MOST_SIDE, MOST_PIXELS] = [64, 4096, 2048 ** 2];
export const MOST_FILE_PIXELS = 64e6;
const MOST_FILE_BYTES = 25 * 2 ** 20;
const MOST_CANVAS_PIXELS = 4096 ** 2; // on an iPhone

export const pngOf = (canvas) => new Promise((resolve) => canvas.toBlob(resolve));
export const pixelsOf = (canvas) => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
export const areaOf = ([width, height]) => width * height;
export const sidesOf = (size) => size.split("x").map(Number);
export const originalOf = (drawing) => drawing.original ?? drawing;
export const largestShowable = (drawing) => (drawing.original?.showable ? drawing.original : drawing).file;

/** The same shape, with at most this many pixels. */
export function within(size, pixels) {
  const shrink = Math.min(1, Math.sqrt(pixels / areaOf(size)));
  return size.map((side) => Math.max(1, Math.floor(side * shrink + 1e-9)));
}

/** The nearest size that the API draws whole. */
export function drawable(size, pixels = MOST_PIXELS) {
  const shrink = Math.min(1, MOST_SIDE / Math.max(...size), Math.sqrt(pixels / areaOf(size)));
  const scale = Math.max(shrink, LEAST_SIDE / Math.min(...size));
  return size.map((side) => Math.min(MOST_SIDE, Math.floor(side * scale + 1e-9)));
}

/**
 * The browser reads only what it reads as the router does, so that a phone need not send 48 megapixels.
 * The router reads the rest: HEIC, TIFF, a turned WebP, and a control image's transparency or depth.
 */
async function read(file, field) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 4).arrayBuffer()));
  if (start.startsWith("\xff\xd8\xff") || (start === "\x89PNG" && field === "image")) {
    const bitmap = await createImageBitmap(file);
    return { bitmap, size: [bitmap.width, bitmap.height], showable: true };
  }
  const response = await call("v1/images/input", { method: "POST", ...asForm({}, { [field]: file }) });
  const bitmap = await createImageBitmap(await response.blob());
  return { bitmap, size: sidesOf(response.headers.get("x-zimage-own-size")), showable: false };
}

/** A drawing, or null. */
export async function openPicture(file, field = "image") {
  try {
    const { bitmap, ...own } = await read(file, field);
    const size = drawable(own.size);
    const drawing = { file: await pngOf(fitted(bitmap, size, "#fff")), size, strokes: [] };
    if (field !== "image" || areaOf(own.size) <= areaOf(size)) return drawing;
    const copy = new Blob([await file.arrayBuffer()], { type: file.type }); // the file on the disk may change
    return { ...drawing, original: await sendable({ ...own, file: copy }) };
  } catch (error) {
    toast([say("notAPicture", { name: file.name }), error instanceof Failure ? explainFailure(error) : ""]);
    return null;
  }
}

/** A picture that is past the API's limits on a file becomes a JPEG, and the page says so. */
export async function sendable(picture) {
  if (picture.file.size <= MOST_FILE_BYTES && areaOf(picture.size) <= MOST_FILE_PIXELS) return picture;
  const size = within(picture.size, MOST_FILE_PIXELS);
  const canvas = fitted(await createImageBitmap(picture.file), size, "#fff");
  let file;
  for (const quality of [0.98, 0.9, 0.7]) {
    file = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", quality));
    if (file.size <= MOST_FILE_BYTES) break;
  }
  toast(say("sentAsJpeg", { size: size.join(" × ") }));
  return { ...picture, file, size };
}

/** The shares of a picture's width and height that an image of this size keeps: its middle, as in the router. */
export function keptShares([width, height], [across, down]) {
  const wider = (width * down) / (height * across);
  return [Math.min(1, 1 / wider), Math.min(1, wider)];
}

/** A canvas of this size, filled by the middle of the image. */
export function fitted(image, [width, height], ground = "transparent") {
  const canvas = h("canvas", { width, height });
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: ground, imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  const [across, down] = keptShares([image.width, image.height], [width, height]);
  const [fullWidth, fullHeight] = [width / across, height / down];
  context.drawImage(image, (width - fullWidth) / 2, (height - fullHeight) / 2, fullWidth, fullHeight);
  return canvas;
}

export async function controlImage({ file, size: ownSize, strokes, traced }, size) {
  const image = file
    ? await createImageBitmap(file)
    : painted(strokes, ownSize, SKETCH_INK, traced && (await createImageBitmap(traced)));
  return fitted(image, drawable(size), "#000");
}

/** The files of a request, by their fields. `size` is WIDTHxHEIGHT or auto. */
export async function filesOf({ source, control }, size) {
  const files = {};
  if (!source && !control) return files;
  const sides = size === "auto" ? (source ?? control).size : sidesOf(size);
  if (source) {
    const isMasked = source.strokes.length > 0;
    const sent = isMasked || areaOf(sides) > areaOf(source.size) ? originalOf(source) : source;
    files.image = sent.file;
    if (isMasked) files.mask = await pngOf(maskOf(source.strokes, within(sent.size, MOST_CANVAS_PIXELS)));
  }
  if (control) files.control_image = await pngOf(await controlImage(control, sides));
  return files;
}
