// The requests that are under way. Each is sent at once, so the router decides their order and their GPUs.
// An entry is `{id, request, inputs, cancel, finished, share, preview}`. Its `share` is null while it waits.

import { say } from "../common/language.js";
import { warnWhile } from "../common/leaving.js";
import { toast } from "../common/toasts.js";
import { showProblem } from "../form/problem.js";
import { extended } from "../painting/borders.js";
import { areaOf, filesOf, MOST_PIXELS, sidesOf } from "../painting/images.js";
import { Failure, KEY_NEEDED } from "../server/api.js";
import { follow, keptJobs, submit } from "../server/jobs.js";
import { askForKey } from "../server/key.js";
import { isReady, server } from "../server/state.js";
import { drawAsStream, firstOf, isStreamFree } from "../server/streams.js";
import { isStored, savePicture } from "./pictures.js";

const LONG_SECONDS = 10;
const LEAST_SECONDS = 2.5; // for a usual picture: what is large counts as long on any GPU
const MOST_IMAGES = 10;
const ONLY_FOR_JOBS = ["insufficient_quota", "overloaded", "unavailable"]; // refusals that a stream may not get

const queue = [];
let lastId = 0;

/** The events `queued`, `advanced`, `drawn` and `ended` have `{entry}`, and `drawn` also has the `picture`. */
export const onQueue = (name, listener) => addEventListener(name, ({ detail }) => listener(detail));
const announce = (name, detail) => dispatchEvent(new CustomEvent(name, { detail }));

/** `inputs` are the form's drawings, or the gallery picture that is the `parent`. The gallery keeps them. */
export function enqueue(request, inputs = {}) {
  showProblem(null);
  lastId = Math.max(Date.now(), lastId + MOST_IMAGES); // its pictures take the next IDs
  run({ id: lastId + Math.random(), request, inputs });
}

async function run(record) {
  const controller = new AbortController();
  const entry = { ...record, cancel: () => controller.abort(), finished: 0, share: null, preview: null };
  entry.ending = Promise.withResolvers();
  queue.push(entry);
  announce("queued", { entry });
  const failure = await draw(entry, controller.signal).catch((error) => error);
  queue.splice(queue.indexOf(entry), 1);
  entry.ending.resolve();
  announce("ended", { entry });
  const goesOn = entry.job && failure instanceof Failure; // its cancellation did not reach the server
  if (controller.signal.aborted && !goesOn) toast(say("cancelled"));
  else if (failure?.code === KEY_NEEDED && (await askForKey(true))) enqueue(record.request, record.inputs);
  else if (failure) showProblem(failure);
}

/** A router that is too busy for a stream still takes a job. Without jobs, it waits for the requests before it. */
async function draw(entry, signal) {
  const files = entry.job ? {} : (entry.files ?? (await filesOf(entry.inputs, entry.request.size)));
  for (let wantsJob = entry.files || needsJob(entry); ; wantsJob = server.account?.jobs) {
    const before = queue[queue.indexOf(entry) - 1];
    if (wantsJob) entry.job ??= await jobFor({ ...entry, files });
    try {
      return await collect(entry, files, signal);
    } catch (failure) {
      if (failure.code !== "overloaded" || entry.job || entry.finished) throw failure;
      if (server.account?.jobs && !wantsJob) continue;
      if (!before) throw failure;
      await firstOf([before.ending.promise], signal);
    }
  }
}

async function collect(entry, files, signal) {
  const pictures = [];
  const updates = entry.job
    ? follow(entry, signal, () => pictures.every(isStored))
    : drawAsStream(entry.request, files, signal);
  announce("advanced", { entry });
  for await (const { image, ...progress } of updates) {
    Object.assign(entry, progress);
    if (image) {
      const picture = pictureOf(entry, image);
      entry.finished = pictures.push(picture);
      await savePicture(picture);
      announce("drawn", { entry, picture });
    }
    announce("advanced", { entry });
  }
}

/** Null if the browser or the server cannot store it. */
const jobFor = (record) =>
  submit(record).catch((error) => {
    if (error instanceof Failure && !ONLY_FOR_JOBS.includes(error.code)) throw error;
    return null;
  });

/** A job has no previews, so a quick picture is drawn as a stream. */
function needsJob({ request, inputs }) {
  if (!server.account?.jobs) return false;
  const workers = server.workers.filter(isReady);
  if (!workers.length || !isStreamFree() || request.upscale) return true;
  const { n = 1, num_inference_steps: steps = server.account.default_steps } = request;
  const passes = steps * (Math.max(request.guidance_scale ?? 0, request.true_cfg_scale ?? 0) > 1 ? 2 : 1);
  const usualPictures = drawnArea(request, inputs.source) * (passes / 8) * Math.ceil(n / workers.length);
  const seconds = Math.max(LEAST_SECONDS, ...workers.map((worker) => (worker.mean_latency_ms ?? 0) / 1000));
  return usualPictures * seconds > LONG_SECONDS;
}

/** In pictures of the model's usual size. A part around a mask is drawn at that size, however large the photo is. */
function drawnArea({ size = "auto", extend, mask_padding: padding }, source) {
  if (size === "auto" && !source) return 1;
  const area = areaOf(size === "auto" ? extended(source.size, extend) : sidesOf(size));
  const isPart = padding !== undefined || (area > MOST_PIXELS && (extend || source?.strokes.length));
  return isPart ? 1 : area / server.model.default_side ** 2;
}

function pictureOf({ id, request: { n, ...request }, inputs }, image) {
  return {
    ...inputs,
    id: id + image.index, // the same in every tab that follows this job
    file: image.file,
    request: { ...request, size: image.size, seed: image.seed },
    settings: image.settings, // a tenant's file does not hold them
    served: server.workers.find((worker) => worker.id === image.worker)?.model,
    warnings: image.warnings,
    seconds: image.seconds ?? Math.max(0, Date.now() - id) / 1000,
  };
}

warnWhile(() => queue.some((entry) => !entry.job));
keptJobs().then((records) => records.forEach(run));
