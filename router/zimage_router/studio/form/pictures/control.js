// The drawing that the ControlNet follows, or null: a sketch, or a picture. The preview is what the model sees.
// A sketch over a picture also has that `photo`, which is only shown, and the lines that were `traced` from it.

import { byId, formChanged, onFileChosen } from "../../common/dom.js";
import { say } from "../../common/language.js";
import { toast } from "../../common/toasts.js";
import { edgesOf } from "../../painting/edges.js";
import { edit } from "../../painting/editor.js";
import { controlImage, drawable, openPicture, pixelsOf, pngOf } from "../../painting/images.js";
import { server, watch } from "../../server/state.js";
import { crops, currentSize } from "../sizes.js";
import { currentBorders, currentSource } from "./source.js";

const { control_preprocess: preprocess, control_scale: scale } = byId("form").elements;
let control = null;
let lastPreview = 0; // previews can end out of order: a larger one takes longer

export const currentControl = () => control;
export const chosenPreprocess = () => preprocess.value;

export function setControl(next, chosen = "none") {
  control = next;
  preprocess.value = "none"; // which stays if the page does not know the choice
  preprocess.value = chosen;
  if (control) byId("control-field").open = true;
  byId("control-choices").hidden = Boolean(control);
  byId("control").disabled = !control;
  byId("preprocess").hidden = !control?.file;
  byId("edit-sketch-word").replaceChildren(say(control?.file ? "drawOver" : "editSketch"));
  showField();
  showScale();
  showPreview();
}

export async function followPicture(file) {
  const next = await openPicture(file, "control_image");
  if (next) replace(next, "canny");
}

function change(next, chosen) {
  setControl(next, chosen);
  formChanged();
}

function replace(next, chosen) {
  const before = [control, preprocess.value];
  if (control) toast(say(next ? "controlReplaced" : "controlRemoved"), { undo: () => change(...before) });
  change(next, chosen);
}

async function preview(drawing) {
  const canvas = await controlImage(drawing, currentSize());
  if (preprocess.value === "canny") canvas.getContext("2d").putImageData(edgesOf(pixelsOf(canvas)), 0, 0);
  return canvas;
}

/** A picture becomes a sketch, which begins with the lines that the preview shows. */
async function asSketch() {
  if (control && !control.file) return control;
  const blank = { file: null, size: drawable(currentSize()), strokes: [] };
  if (!control) return blank;
  return { ...blank, strokes: [{ traced: true }], traced: await pngOf(await preview(control)), photo: control.file };
}

async function sketch() {
  const drawing = await asSketch();
  const backdrop = drawing.photo ?? (currentBorders() ? null : currentSource()?.file);
  edit({ ...drawing, kind: "sketch", result: currentSize(), backdrop }, (strokes) => {
    (control?.file ? replace : change)(strokes.length ? { ...drawing, strokes } : null);
  });
}

async function showPreview() {
  const [drawing, isDepth, turn] = [control, preprocess.value === "depth", ++lastPreview];
  byId("edit-sketch").hidden = isDepth;
  if (!drawing) return;
  const canvas = await preview(drawing);
  if (turn !== lastPreview) return;
  byId("control-preview").replaceChildren(canvas);
  byId("depth-note").hidden = !isDepth;
  byId("control-note").replaceChildren(crops(drawing) ? say("cropped") : "");
}

function showField() {
  byId("control-field").hidden = !control && !server.model?.controlnet;
  byId("find-depth").hidden = preprocess.value !== "depth" && !server.model?.depth_model;
}

function showScale() {
  byId("control-scale-value").textContent = scale.valueAsNumber.toFixed(2);
}

onFileChosen(byId("choose-control"), byId("control-file"), followPicture);
byId("sketch").onclick = byId("edit-sketch").onclick = sketch;
byId("remove-control").onclick = () => {
  replace(null);
  byId("sketch").focus();
};
scale.oninput = showScale;
byId("preprocess").oninput = showPreview;
addEventListener("sized", showPreview);
watch(showField);
