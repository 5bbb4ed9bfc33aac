import { hasToken, perform, read, Refusal, setToken } from "./api.js";
import { bar, chart, element, rate, reasons, show, smooth, state, time } from "./parts.js";

const REFRESH_MS = 1000;
const HISTORY_MS = 4000;
const MOST_LINES = 500;
const GIB = 2 ** 30;

/** @param {string} selector @returns {any} */
const find = (selector) => document.querySelector(selector);
/** @param {import("./parts.js").Content[]} content */
const cell = (...content) => element("td", "", ...content);
/** @param {unknown} value */
const number = (value) => element("td", "number", String(value));
/** @param {any[] | undefined} points @param {string} name */
const course = (points, name) => (points ?? []).map((point) => point[name]);

const logs = { gpu: "", after: 0 };
/** @type {any} */
let history = { taken: 0 };

/** @param {string} label @param {string} operation @param {Record<string, string>} query @param {string} question */
function button(label, operation, query, question = "") {
  const made = element("button", "", label);
  Object.assign(made.dataset, { operation, query: JSON.stringify(query), question });
  return made;
}

/** @param {any} gpu @param {any[]} workers @param {any[] | undefined} points */
function gpuRow({ id, recent, memory_used_bytes: used, memory_total_bytes: total, ...gpu }, workers, points) {
  const title = element("strong", "", `GPU ${id} `);
  const condition = gpu.state === "ok" ? [] : [state(gpu.state), gpu.fatal_xid ? ` Xid ${gpu.fatal_xid}` : ""];
  const reason = gpu.reason ? [element("small", "reason", gpu.reason)] : [];
  const load = { own: smooth(course(points, "own_utilization")), foreign: course(points, "foreign_utilization") };
  const restart = button("Restart", "restart", { gpu: id }, `Restart the workers on GPU ${id}, one at a time?`);
  restart.toggleAttribute("disabled", gpu.state !== "ok" || !workers.some((worker) => worker.supervised));
  const others = [...new Set(workers.flatMap((worker) => worker.gpus))].filter((other) => other !== id);
  const warning = others.length > 0 ? ` They also run on ${others.join(", ")}, and stop there too.` : "";
  const drain = ["drained", "faulted"].includes(gpu.state)
    ? button("Undrain", "undrain", { gpu: id })
    : button("Drain", "drain", { gpu: id }, `Let GPU ${id}'s requests finish, then stop its workers?${warning}`);
  const row = element(
    "tr",
    "",
    cell(title, ...condition, element("small", "", gpu.name), ...reason),
    cell(...workers.map((worker) => element("div", "", element("span", "name", worker.upstream), state(worker.state)))),
    cell(bar(gpu.own_utilization, "own")),
    cell(bar(gpu.foreign_utilization, "foreign")),
    cell(chart(load, 100, (top) => `${top}%`)),
    cell(bar(total ? Math.round((100 * used) / total) : null, "quiet", `${rate(used / GIB)} / ${rate(total / GIB)} GiB`)),
    number(gpu.in_flight),
    number(gpu.queued),
    number(rate(recent.requests_per_second)),
    number(`${time(recent.latency_p50_seconds)} / ${time(recent.latency_p95_seconds)}`),
    cell(...reasons(recent.reasons)),
    cell(drain, restart),
  );
  row.dataset.gpu = id;
  return row;
}

/** @param {any} worker */
function isServing({ state }) {
  return state === "ready" || state === "busy";
}

/** @param {any} upstream @param {any[]} workers @param {any[] | undefined} points */
function upstreamRow({ name, in_flight, queued, recent, pool }, workers, points) {
  const ready = workers.filter(isServing).length;
  const restart = button("Restart", "restart", { upstream: name }, `Restart the workers of ${name}, one at a time?`);
  restart.toggleAttribute("disabled", !workers.some((worker) => worker.supervised));
  const tone = ready === 0 ? (pool?.min === 0 && !pool.reason ? "quiet" : "bad") : ready === workers.length ? "good" : "";
  const reason = pool?.reason ? [element("small", "reason", pool.reason)] : [];
  return element(
    "tr",
    "",
    cell(element("strong", "name", name)),
    cell(element("span", `state ${tone}`, workers.length > 0 ? `${ready} of ${workers.length}` : "no copy"), ...reason),
    number(in_flight),
    cell(chart({ own: course(points, "queued") }), String(queued)),
    cell(chart({ own: course(points, "requests_per_second") }, undefined, rate), rate(recent.requests_per_second)),
    cell(chart({ own: course(points, "latency_p95_seconds") }, undefined, time), time(recent.latency_p95_seconds)),
    number(time(recent.first_byte_p95_seconds)),
    number(rate(recent.errors_per_second)),
    cell(restart),
  );
}

/** @param {any} worker */
function failure({ upstream, worker, gpus, state, restarts, warning, last_failure }) {
  const place = gpus.length > 0 ? `on GPU ${gpus.join(",")}` : `server ${worker}`;
  return element("pre", "", element("strong", "", `${upstream} ${place}`), ` (${state}, restarts: ${restarts}) ${[warning, last_failure].filter(Boolean).join("\n")}`);
}

/** @param {any} status */
function draw({ version, ready, config_error, gpus, upstreams, workers }) {
  /** @type {(test: (worker: any) => boolean) => any[]} */
  const those = (test) => workers.filter(test);
  const simulated = gpus.some((/** @type {any} */ gpu) => gpu.simulated) ? "simulated " : "";
  const served = new Set(those(isServing).map((worker) => worker.upstream));
  const lacking = upstreams.flatMap((/** @type {any} */ { name, pool }) => (served.has(name) || pool?.min === 0 ? [] : [name]));
  const cause = lacking.length > 0 ? `; no ready worker: ${lacking.join(", ")}` : "";
  showReadiness((ready ? "ready" : "not ready") + cause, ready && !cause ? "good" : "bad");
  find("#summary").textContent = `version ${version} · ${gpus.length} ${simulated}GPUs · ${workers.length} workers`;
  find("#config-error").hidden = !config_error;
  show(find("#config-error pre"), [new Text(config_error ?? "")]);

  const gpuRows = [], upstreamRows = [];
  for (const gpu of gpus) {
    gpuRows.push(gpuRow(gpu, those((worker) => worker.gpus.includes(gpu.id)), history.gpus[gpu.id]));
    if (!find(`#log-gpu [value="${gpu.id}"]`)) find("#log-gpu").add(new Option(`GPU ${gpu.id}`, gpu.id));
  }
  const histories = new Map(Object.entries(history.upstreams));
  for (const upstream of upstreams) {
    upstreamRows.push(upstreamRow(upstream, those((worker) => worker.upstream === upstream.name), histories.get(upstream.name)));
  }
  const failures = those((worker) => worker.warning || worker.last_failure).map(failure);
  show(find("#gpus tbody"), gpuRows);
  show(find("#upstreams tbody"), upstreamRows);
  show(find("#failures div"), failures);
  find("#gpus").hidden = gpus.length === 0;
  find("#failures").hidden = failures.length === 0;
}

/** @param {string} text @param {string} tone */
function showReadiness(text, tone) {
  show(find("#ready"), [new Text(text)]);
  find("#ready").className = `state ${tone}`;
}

async function drawNewLines() {
  const [asked, box] = [{ ...logs }, find("#lines")];
  const { lines, next, truncated } = await read("logs", { gpu: asked.gpu, after: `${asked.after}`, lines: `${MOST_LINES}` });
  if (asked.gpu !== logs.gpu || asked.after !== logs.after) return;
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  if (truncated && logs.after > 0) box.append(element("div", "quiet", "… some lines are left out"));
  for (const line of lines) {
    const tag = `${new Date(line.time).toTimeString().slice(0, 8)} ${line.upstream} GPU ${line.gpu} | `;
    box.append(element("div", "", element("span", "quiet", tag), element("bdi", "", line.text)));
  }
  while (box.childElementCount > MOST_LINES) box.firstChild.remove();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
  logs.after = next;
}

async function refresh() {
  let trouble = "", needsToken = false;
  try {
    if (Date.now() - history.taken > HISTORY_MS) history = { taken: Date.now(), ...(await read("history")) };
    draw(await read("status"));
    find("main").hidden = find("#reload").hidden = false;
    await drawNewLines();
  } catch (error) {
    needsToken = error instanceof Refusal && error.needsToken;
    if (needsToken) trouble = hasToken() ? "That is not this instance's admin.token." : "";
    else trouble = error instanceof Refusal ? error.message : "gpulb does not answer. What is shown is no longer current.";
    showReadiness(needsToken ? "locked" : "unknown", "");
  }
  find("main").classList.toggle("stale", Boolean(trouble) || needsToken);
  find("#login").hidden = !needsToken;
  find("#trouble").hidden = !trouble;
  show(find("#trouble"), [new Text(trouble)]);
}

/** @param {string} operation @param {Record<string, string>} query */
async function operate(operation, query) {
  /** @type {(text: string, tone?: string) => void} */
  const tell = (text, tone = "") => Object.assign(find("#outcome"), { textContent: text, className: `notice ${tone}`, hidden: false });
  tell(`${operation}…`);
  await perform(operation, query, (step) => tell(`${operation}… ${step}`)).then(tell, (error) => tell(error.message, "bad"));
}

find("main").addEventListener("click", (/** @type {any} */ { target: { dataset } }) => {
  if (dataset.operation && (!dataset.question || confirm(dataset.question))) operate(dataset.operation, JSON.parse(dataset.query));
});
find("#outcome").addEventListener("click", () => (find("#outcome").hidden = getSelection()?.isCollapsed));
find("#reload").addEventListener("click", () => operate("reload", {}));
find("#log-gpu").addEventListener("change", () => {
  Object.assign(logs, { gpu: find("#log-gpu").value, after: 0 });
  find("#lines").replaceChildren();
  refresh();
});
find("#login").addEventListener("submit", (/** @type {Event} */ event) => {
  event.preventDefault();
  setToken(find("#token").value);
  find("#login").reset();
  refresh();
});

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
