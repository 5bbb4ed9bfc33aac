// What has happened: the keys' use, the workers' last failures, and the timeline.

import { cell, element, find, number, row, show, showTable, state } from "./parts.js";

const MOST_KEYS = 50;
const COUNTS = ["requests", "seconds", "input_tokens", "output_tokens"];

/** Keys whose requests wait come first, and then those that have used the most time. @param {any} status @param {any[]} usage */
export function drawKeys({ queued_by_key }, usage) {
  const queued = new Map(Object.entries(queued_by_key));
  const totals = [...new Set([...queued.keys(), ...usage.map(({ key }) => key)])].map((key) => {
    const rows = usage.filter((row) => row.key === key);
    const sums = COUNTS.map((name) => rows.reduce((sum, row) => sum + row[name], 0));
    return { key, waiting: queued.get(key) ?? 0, sums, upstreams: rows.map((row) => row.upstream).join(", ") };
  });
  totals.sort((a, b) => b.waiting - a.waiting || b.sums[1] - a.sums[1]);
  const rows = totals.slice(0, MOST_KEYS).map(({ key, waiting, sums, upstreams }) => {
    const name = key === null ? element("span", "quiet", "no key") : element("strong", "name", key);
    return row(JSON.stringify(key), cell(name), number(waiting), ...sums.map((sum) => number(Math.round(sum).toLocaleString("en"))), cell(upstreams));
  });
  showTable("keys", rows);
}

/** @param {{workers: any[]}} status */
export function drawFailures({ workers }) {
  const failures = workers.filter((worker) => worker.warning || worker.last_failure).map(({ gpus, ...worker }) => {
    const title = `${worker.upstream} ${gpus.length > 0 ? `on GPU ${gpus.join(",")}` : `server ${worker.worker}`}`;
    const text = [worker.warning, worker.last_failure].filter(Boolean).join("\n");
    return element("pre", "", element("strong", "", title), ` (${worker.state}, restarts: ${worker.restarts}) ${text}`);
  });
  show(find("#failures div"), failures);
  find("#failures").hidden = failures.length === 0;
}

/** @param {{events: any[], pool_events: any[]}} status */
export function drawTimeline({ events, pool_events }) {
  const latestFirst = [...pool_events, ...events].sort((a, b) => a.time.localeCompare(b.time)).reverse();
  const rows = latestFirst.map(({ time, upstream, gpus, action, reason }) => {
    const when = Object.assign(element("time", "", new Date(time).toLocaleString("sv")), { dateTime: time });
    return row(`${time} ${upstream} ${gpus} ${action}`, cell(when), cell(state(action)), cell(upstream), cell(gpus.join(",")), cell(reason));
  });
  showTable("timeline", rows);
}
