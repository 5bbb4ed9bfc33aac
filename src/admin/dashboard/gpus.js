// The table of GPUs.

import { button } from "./actions.js";
import { bar, cell, chart, element, errors, number, rate, row, series, showTable, smooth, state, time, warningAboutTheLast } from "./parts.js";

const GIB = 2 ** 30;
const COLOURS = ["own", "second", "third"];
/** Less than this is the driver's own. */
const LEAST_FOREIGN_BYTES = GIB / 20;
/** @type {Record<string, string>} */
const REASONS = {
  load: "best choice",
  affinity: "client asked for it",
  spill: "asked-for GPU busy",
  session: "same session",
  region: "has its memory",
  sequence: "same sequence",
  prefix: "prompt cached",
  model: "model loaded",
  response: "has the response",
  fallback: "as a fallback",
};

/** @param {any} worker */
const runs = ({ state }) => state !== "stopped" && state !== "backoff";

/** @param {Record<string, number>} counts */
function reasons(counts) {
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  const sorted = Object.entries(counts).sort((a, b) => b[1] - a[1]);
  return sorted.map(([name, count]) => element("div", "", `${Math.round((100 * count) / total)}% ${REASONS[name] ?? name}`));
}

/** @param {any} gpu @param {any[]} workers */
function memory({ memory_used_bytes: used, memory_free_bytes: free, memory_total_bytes: total }, workers) {
  const own = workers.filter((worker) => runs(worker) && worker.gpu_memory);
  const parts = own.map((worker, at) => ({ name: worker.upstream, bytes: worker.gpu_memory, kind: COLOURS[at % COLOURS.length] }));
  const rest = (used ?? 0) - parts.reduce((sum, part) => sum + part.bytes, 0);
  // The memory of a worker whose size is unknown is in the rest too.
  const isForeign = workers.filter(runs).every((worker) => worker.gpu_memory !== null);
  if (rest > LEAST_FOREIGN_BYTES) parts.push({ name: isForeign ? "other jobs" : "in use", bytes: rest, kind: isForeign ? "foreign" : "quiet" });
  const filled = parts.map(({ bytes, kind }) => {
    const part = element("span", kind);
    part.style.width = `${((100 * bytes) / total).toFixed(1)}%`;
    return part;
  });
  const legend = parts.map(({ name, bytes, kind }) => element("span", "", element("span", `key ${kind}`), `${name} ${rate(bytes / GIB)} `));
  if (!total) return legend.length > 0 ? [element("small", "legend", ...legend)] : [bar(null, "")];
  const room = element("span", "", `free ${rate((free ?? total - used) / GIB)} of ${rate(total / GIB)}`);
  return [element("span", "bar memory", ...filled), element("small", "legend", ...legend, room)];
}

/** @param {any} worker */
function workerLine({ upstream, state: name, in_flight, concurrency }) {
  const slots = element("span", "quiet slots", concurrency ? `${in_flight} of ${concurrency} slots` : "");
  slots.title = "Requests in flight, and the worker's limit";
  return element("div", "", element("span", "name", upstream), state(name), " ", slots);
}

/** @param {string} id @param {any[]} workers Those on this GPU. @param {any[]} all */
function questionBeforeADrain(id, workers, all) {
  const others = [...new Set(workers.flatMap((worker) => worker.gpus))].filter((other) => other !== id);
  const also = others.length > 0 ? ` They also run on ${others.join(", ")}, and stop there too.` : "";
  return `${warningAboutTheLast(workers, all)}Let GPU ${id}'s requests finish, then stop its workers?${also}`;
}

/** @param {any} gpu @param {any[]} all @param {any[] | undefined} points */
function gpuRow(gpu, all, points) {
  const { id, recent } = gpu;
  const [name, query, workers] = [`GPU ${id}`, { gpu: id }, all.filter((worker) => worker.gpus.includes(id))];
  const shown = gpu.state === "drained" && workers.some(runs) ? "draining" : gpu.state;
  const condition = shown === "ok" ? [] : [state(shown), gpu.fatal_xid ? ` Xid ${gpu.fatal_xid}` : ""];
  const reason = gpu.reason ? [element("small", "bad", gpu.reason)] : [];
  const load = { own: smooth(series(points, "own_utilization")), foreign: series(points, "foreign_utilization") };
  const drain = ["drained", "faulted"].includes(gpu.state)
    ? button("Undrain", name, query)
    : button("Drain", name, query, { question: questionBeforeADrain(id, workers, all) });
  const restart = button("Restart", name, query, {
    question: `${warningAboutTheLast(workers, all)}Restart the workers on ${name}, one at a time?`,
    isUsable: gpu.state === "ok" && workers.some((worker) => worker.supervised),
  });
  return row(
    id,
    cell(element("strong", "", `${name} `), ...condition, Object.assign(element("small", "", gpu.name), { title: gpu.name }), ...reason),
    cell(...workers.map(workerLine)),
    cell(...memory(gpu, workers)),
    cell(element("div", "", bar(gpu.own_utilization, "own")), element("div", "", bar(gpu.foreign_utilization, "foreign"))),
    cell(chart(load, 100, (top) => `${top}%`)),
    number(`${gpu.in_flight} / ${gpu.queued}`),
    number(rate(recent.requests_per_second)),
    errors(recent),
    number(`${time(recent.latency_p50_seconds)} / ${time(recent.latency_p95_seconds)}`),
    cell(...reasons(recent.reasons)),
    cell(drain, restart),
  );
}

/** @param {{gpus: any[], workers: any[]}} status @param {Record<string, any[]>} history */
export function drawGpus({ gpus, workers }, history) {
  showTable("gpus", gpus.map((gpu) => gpuRow(gpu, workers, history[gpu.id])));
}
