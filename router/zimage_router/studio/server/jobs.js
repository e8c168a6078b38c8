// Draws as a job, which outlives the page. Until the gallery has its images, the browser keeps
// `{id, request, inputs}` with the `files` to send or, once they are sent, the ID of the `job`.

import { jobStore } from "../common/account.js";
import { warnUntil } from "../common/leaving.js";
import { asBody, call, Failure, read } from "./api.js";
import { firstOf } from "./streams.js";

const POLL_MS = 1000;
const DELETE_MS = 3000;

export const keptJobs = () => jobStore.all().catch(() => []);

const pause = (signal) => firstOf([new Promise((resolve) => setTimeout(resolve, POLL_MS))], signal);
const deleteJob = (job) => call(`v1/jobs/${job}`, { method: "DELETE", signal: AbortSignal.timeout(DELETE_MS) });

/** Resolves to the ID of the job. The same record gives the same job, so a reload draws nothing twice. */
export const submit = (record) => warnUntil(keepAndSend(record));

async function keepAndSend({ id, request, inputs, files }) {
  await jobStore.put({ id, request, inputs, files });
  const { body, headers } = asBody({ ...request, priority: "normal" }, files);
  const options = { method: "POST", body, headers: { ...headers, "idempotency-key": `page-${id}` } };
  const { id: job } = await read("v1/jobs", options).catch(async (failure) => {
    await jobStore.delete(id);
    throw failure;
  });
  await jobStore.put({ id, request, inputs, job }).catch(() => {}); // the first record leads to the job too
  return job;
}

/** Yields as `drawAsStream` does. The server keeps the images unless `areKept()` says that the browser does. */
export async function* follow({ id, job }, signal, areKept) {
  try {
    yield* updates(job, signal);
    if (!areKept()) return;
  } catch (failure) {
    if (signal.aborted) await deleteJob(job);
    const isOurs = await jobStore.get(id); // or another tab has dealt with it
    await jobStore.delete(id);
    if (isOurs) throw failure;
    return;
  }
  await jobStore.delete(id);
  deleteJob(job).catch(() => {}); // it expires anyway
}

async function* updates(id, signal) {
  for (; ; await pause(signal)) {
    const job = await patiently(() => read(`v1/jobs/${id}`, { signal }), signal);
    if (job.status === "running") yield { share: job.progress };
    if (job.status === "running" || job.status === "queued") continue;
    if (!job.result) throw new Failure(job.error ?? { code: "job_gone" });
    const { data, size, warnings } = job.result;
    const seconds = Math.max(1, job.finished - job.created); // both are whole seconds
    for (const [index, image] of data.entries()) {
      // An image's URL may lead to a bucket, and the page may call no other host.
      const path = `v1/jobs/${id}/images/${index}`;
      const file = await patiently(async () => (await call(path, { signal })).blob(), signal);
      yield { share: 1, image: { ...image, index, file, size, warnings, seconds } };
    }
    return;
  }
}

/** A job goes on while the router is away or the key is refused, so the page waits for it. */
async function patiently(attempt, signal) {
  for (; ; await pause(signal)) {
    try {
      return await attempt();
    } catch (failure) {
      signal.throwIfAborted();
      if (failure.code === "not_found") throw new Failure({ code: "job_gone" });
    }
  }
}

export const deleteJobs = async () => Promise.allSettled((await keptJobs()).map(({ job }) => job && deleteJob(job)));
