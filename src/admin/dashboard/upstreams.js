// The table of upstreams.

import { button } from "./actions.js";
import { cell, chart, element, errors, find, isServing, number, rate, row, series, show, showTable, time, warningAboutTheLast } from "./parts.js";

/** @param {any} pool @param {any[]} workers */
function condition(pool, workers) {
  const ready = workers.filter(isServing).length;
  if (pool && ready === 0) {
    const text = ["starting", "asleep", "draining", "stopping"].find((name) => workers.some(({ state }) => state === name));
    const tone = pool.reason || pool.min > 0 ? "bad" : text === "starting" ? "" : "quiet";
    return element("span", `state ${tone}`, text ?? (workers.length > 0 ? workers[0].state : "not loaded"));
  }
  return element("span", `state ${ready === 0 ? "bad" : ready === workers.length ? "good" : ""}`, `${ready} of ${workers.length} ready`);
}

/** @param {any} upstream @param {any[]} workers @param {any[] | undefined} points */
function upstreamRow({ name, in_flight, queued, recent, pool }, workers, points) {
  const query = { upstream: name };
  const restart = button("Restart", name, query, {
    question: `${warningAboutTheLast(workers.filter(isServing).slice(0, 1), workers)}Restart the workers of ${name}, one at a time?`,
    isUsable: workers.some((worker) => worker.supervised),
  });
  const which = pool?.min > 0 ? `all but ${pool.min} of its copies` : "its copies";
  const unloading = { question: `Let the requests of ${name} finish, then stop ${which}?`, isUsable: workers.length > pool?.min };
  const ofThePool = pool ? [button("Load", name, query, { isUsable: !workers.some(isServing) }), button("Unload", name, query, unloading)] : [];
  return row(
    name,
    cell(element("strong", "name", name)),
    cell(condition(pool, workers), ...(pool?.reason ? [element("small", "bad", pool.reason)] : [])),
    number(in_flight),
    number(workers[0]?.concurrency ?? "–"),
    cell(chart({ own: series(points, "queued") }), String(queued)),
    cell(chart({ own: series(points, "requests_per_second") }, undefined, rate), rate(recent.requests_per_second)),
    cell(chart({ own: series(points, "latency_p95_seconds") }, undefined, time), time(recent.latency_p95_seconds)),
    number(time(recent.first_byte_p95_seconds)),
    errors(recent),
    cell(...ofThePool, restart),
  );
}

/** @param {{upstreams: any[], workers: any[], unrouted: any}} status @param {Record<string, any[]>} history */
export function drawUpstreams({ upstreams, workers, unrouted }, history) {
  const points = new Map(Object.entries(history));
  const rowOf = (/** @type {any} */ upstream) =>
    upstreamRow(upstream, workers.filter((worker) => worker.upstream === upstream.name), points.get(upstream.name));
  showTable("upstreams", upstreams.map(rowOf));
  showRate("unrouted", unrouted.requests_per_second);
  showRate("unauthorized", upstreams.reduce((sum, { recent }) => sum + recent.unauthorized_per_second, 0));
}

/** @param {string} id @param {number} value */
function showRate(id, value) {
  find(`#${id}`).hidden = value === 0;
  show(find(`#${id} span`), [new Text(rate(value))]);
}
