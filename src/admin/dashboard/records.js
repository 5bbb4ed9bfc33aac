// What has happened: the keys' use, the workers' last failures, and the timeline.

import { cell, element, find, number, row, show, showTable, state } from "./parts.js";

const MOST_KEYS = 50;
const COUNTS = ["requests", "seconds", "input_tokens", "output_tokens"];

/** Keys whose requests wait come first, and then those that have used the most time. @param {any} status @param {any[]} usage */
export function drawKeys({ queued_by_key, in_flight_by_key }, usage) {
  const [queued, running] = [queued_by_key, in_flight_by_key].map((counts) => new Map(Object.entries(counts)));
  const totals = [...new Set([...queued.keys(), ...running.keys(), ...usage.map(({ key }) => key)])].map((key) => {
    const rows = usage.filter((row) => row.key === key);
    const sums = COUNTS.map((name) => rows.reduce((sum, row) => sum + row[name], 0));
    return { key, runs: running.get(key) ?? 0, waiting: queued.get(key) ?? 0, sums, upstreams: rows.map((row) => row.upstream).join(", ") };
  });
  totals.sort((a, b) => b.waiting - a.waiting || b.sums[1] - a.sums[1]);
  const rows = totals.slice(0, MOST_KEYS).map(({ key, runs, waiting, sums, upstreams }) => {
    const name = key === null ? element("span", "quiet", "no key") : element("strong", "name", key);
    return row(JSON.stringify(key), cell(name), ...[runs, waiting].map((count) => number(key === null ? "–" : count)), ...sums.map((sum) => number(Math.round(sum).toLocaleString("en"))), cell(upstreams));
  });
  showTable("keys", rows);
}

/** @param {{workers: any[], upstreams: any[]}} status */
export function drawFailures({ workers, upstreams }) {
  const failures = workers.filter((worker) => worker.warning || worker.last_failure).map(({ gpus, ...worker }) => {
    const title = `${worker.upstream} ${gpus.length > 0 ? `on GPU ${gpus.join(",")}` : `server ${worker.worker}`}`;
    const text = [worker.warning, worker.last_failure].filter(Boolean).join("\n");
    return element("pre", "", element("strong", "", title), ` (${worker.state}, restarts: ${worker.restarts}) ${text}`);
  });
  for (const { name, pool } of upstreams) {
    if (pool?.last_failure) failures.push(element("pre", "", element("strong", "", name), ` ${pool.last_failure}`));
  }
  show(find("#failures div"), failures);
  find("#failures").hidden = failures.length === 0;
}

/** @param {{events: any[], pool_events: any[]}} status */
export function drawTimeline({ events, pool_events }) {
  // The pool stops a copy that has failed, and the failure has a row already.
  const failures = new Set(events.filter(({ action }) => action === "failure").map(({ upstream, reason }) => `${upstream} because it ${reason}`));
  const others = pool_events.filter(({ upstream, reason }) => !failures.has(`${upstream} ${reason}`));
  const latestFirst = [...others, ...events].sort((a, b) => a.time.localeCompare(b.time)).reverse();
  const rows = latestFirst.map(({ time, upstream, gpus, action, reason }) => {
    const when = Object.assign(element("time", "", new Date(time).toLocaleString("sv")), { dateTime: time });
    return row(`${time} ${upstream} ${gpus} ${action}`, cell(when), cell(state(action)), cell(upstream), cell(gpus.join(",")), cell(reason));
  });
  showTable("timeline", rows);
}
