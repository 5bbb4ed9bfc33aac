// Asks gpulb for its state every second, and says so when that fails.

import { hasToken, read, Refusal, setToken } from "./api.js";
import { drawGpus } from "./gpus.js";
import { drawOutput } from "./output.js";
import { find, isServing, show } from "./parts.js";
import { drawFailures, drawKeys, drawTimeline } from "./records.js";
import { drawUpstreams } from "./upstreams.js";

const REFRESH_MS = 1000;
const HISTORY_MS = 4000;

/** What is large or changes slowly. @type {any} */
let slow = { taken: 0 };

/** @param {{version: string, ready: boolean, config_error: string | null, gpus: any[], upstreams: any[], workers: any[]}} status */
function drawSummary({ version, ready, config_error, gpus, upstreams, workers }) {
  const served = new Set(workers.filter(isServing).map((worker) => worker.upstream));
  const lacking = upstreams.filter(({ name, pool }) => !served.has(name) && (pool?.min !== 0 || pool.reason)).map(({ name }) => name);
  const cause = lacking.length > 0 ? `${ready ? ", except" : "; no ready worker:"} ${lacking.join(", ")}` : "";
  showReadiness((ready ? "ready" : "not ready") + cause, ready && !cause ? "good" : "bad");
  const simulated = gpus.some((gpu) => gpu.simulated) ? "simulated " : "";
  show(find("#summary"), [new Text(`version ${version} · ${gpus.length} ${simulated}GPUs · ${workers.length} workers`)]);
  find("#config-error").hidden = !config_error;
  show(find("#config-error pre"), [new Text(config_error ?? "")]);
}

/** @param {string} text @param {string} tone */
function showReadiness(text, tone) {
  show(find("#ready"), [new Text(text)]);
  find("#ready").className = `state ${tone}`;
}

async function draw() {
  if (Date.now() - slow.taken > HISTORY_MS) slow = { taken: Date.now(), ...(await read("history")), ...(await read("usage")) };
  const status = await read("status");
  drawSummary(status);
  drawGpus(status, slow.gpus);
  drawUpstreams(status, slow.upstreams);
  drawKeys(status, slow.usage);
  drawTimeline(status);
  drawFailures(status);
  find("main").hidden = find("#reload").hidden = false;
  await drawOutput(status);
}

async function refresh() {
  let trouble = "", needsToken = false;
  try {
    await draw();
  } catch (error) {
    needsToken = error instanceof Refusal && error.needsToken;
    if (needsToken) trouble = hasToken() ? "Wrong token: that is not this instance's admin.token." : "";
    else trouble = error instanceof Refusal ? error.message : "gpulb does not answer. What is shown is no longer current.";
    showReadiness(needsToken ? "locked" : "unknown", "");
  }
  find("main").classList.toggle("stale", Boolean(trouble) || needsToken);
  if (find("#login").hidden === needsToken) {
    find("#login").hidden = !needsToken;
    find(needsToken ? "#token" : "#reload").focus({ preventScroll: !needsToken });
  }
  find("#trouble").hidden = !trouble;
  show(find("#trouble"), [new Text(trouble)]);
}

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
