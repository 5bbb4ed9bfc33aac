// The pieces that the page is made of. Strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";
const POINTS = 300;
const CHART_HEIGHT = 100;
const NONE = "–";
/** @type {Record<string, string>} */
const TONES = { ready: "good", ok: "good", unhealthy: "bad", backoff: "bad", lost: "bad", faulted: "bad", failure: "bad", halt: "bad", refusal: "bad", no_room: "bad" };

/** @typedef {Node | string} Content */
/** @typedef {number | null | undefined} Reading */

/** @param {string} tag @param {string} className @param {Content[]} children */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** @param {string} name */
export const state = (name) => element("span", `state ${TONES[name] ?? ""}`, name);

/** @param {Reading} percent @param {string} kind @param {string} label */
export function bar(percent, kind, label = `${percent}%`) {
  if (percent == null) return element("span", "quiet", NONE);
  const filled = element("span", "");
  filled.style.width = `${percent}%`;
  return element("span", "", element("span", `bar ${kind}`, filled), label);
}

/**
 * The latest point is at the right edge, and a missing one leaves a gap.
 * @param {Record<string, Reading[]>} lines by class name @param {number} [top] @param {(top: number) => string} [describe]
 */
export function chart(lines, top, describe = String) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", `0 -3 ${POINTS} ${CHART_HEIGHT + 6}`);
  svg.setAttribute("preserveAspectRatio", "none");
  const most = top ?? Math.max(0, ...Object.values(lines).flat().map(Number));
  svg.appendChild(document.createElementNS(SVG, "title")).textContent = `The top is ${describe(most)}`;
  for (const [kind, values] of Object.entries(lines)) {
    const steps = values.map((value, at) => {
      // A flat stretch needs only its ends, and most upstreams of a pool are idle.
      if (value == null || (value === values[at - 1] && value === values[at + 1])) return "";
      const y = CHART_HEIGHT * (1 - value / (most || 1));
      return `${values[at - 1] == null ? "M" : "L"}${POINTS - values.length + at} ${y.toFixed(0)}`;
    });
    const path = svg.appendChild(document.createElementNS(SVG, "path"));
    path.setAttribute("class", kind);
    path.setAttribute("d", steps.join(""));
  }
  return svg;
}

/** A second holds few requests, so our load is drawn as a running mean. @param {number[]} values */
export function smooth(values) {
  const windows = values.map((_, at) => values.slice(Math.max(0, at - 4), at + 1));
  return windows.map((last) => last.reduce((sum, value) => sum + value) / last.length);
}

/** @param {number} value */
export const rate = (value) => value.toFixed(value > 0 && value < 10 ? 1 : 0);

/** @param {Reading} seconds */
export function time(seconds) {
  if (seconds == null) return NONE;
  return seconds < 1 ? `${rate(seconds * 1000)}\u00a0ms` : `${rate(seconds)}\u00a0s`;
}

/** @param {Content[]} content */
export const cell = (...content) => element("td", "", ...content);

/** @param {unknown} value */
export const number = (value, tone = "") => element("td", `number ${tone}`, String(value));

/** @param {any} recent */
export const errors = ({ errors_per_second: value }) => number(rate(value), value > 0 ? "bad" : "");

/** @param {any[] | undefined} points @param {string} name */
export const series = (points, name) => (points ?? []).map((point) => point[name]);

/** @param {string} selector @returns {any} */
export const find = (selector) => document.querySelector(selector);

/** @param {any} worker */
export const isServing = ({ state }) => state === "ready" || state === "busy";

/** Empty unless an upstream has no ready worker but these. @param {any[]} workers @param {any[]} all */
export function warningAboutTheLast(workers, all) {
  const served = new Set(all.filter((worker) => isServing(worker) && !workers.includes(worker)).map((worker) => worker.upstream));
  const left = [...new Set(workers.filter(isServing).map((worker) => worker.upstream))].filter((name) => !served.has(name));
  return left.length > 0 ? `Warning: this is the last ready worker of ${left.join(", ")}. ` : "";
}

/** @param {string} key Names the row across refreshes. @param {HTMLElement[]} cells */
export function row(key, ...cells) {
  const made = element("tr", "", ...cells);
  made.dataset.key = key;
  return made;
}

/** Gives each cell its column's title, which a narrow window shows in the cell. @param {string} id @param {HTMLElement[]} rows */
export function showTable(id, rows) {
  const titles = [...find(`#${id} thead tr`).children].map((title) => title.textContent.trim());
  for (const { children } of rows) [...children].forEach((cell, at) => cell.setAttribute("data-title", titles[at]));
  show(find(`#${id} tbody`), rows);
  find(`#${id}`).hidden = rows.length === 0;
}

/** @param {Node} node */
const keyOf = (node) => (node instanceof HTMLElement ? node.dataset.key : undefined);

/**
 * Changes only what differs, so that a click, the focus and a selection survive each refresh.
 * @param {Node} shown @param {Node[]} wanted
 */
export function show(shown, wanted) {
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...shown.childNodes]) if (!keys.has(keyOf(old))) old.remove();
  wanted.forEach((node, at) => {
    const old = shown.childNodes[at] ?? null;
    if (!old || keyOf(old) !== keyOf(node)) shown.insertBefore(node, old);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Element && node instanceof Element && old.tagName === node.tagName) update(old, node);
    else old.replaceWith(node);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild?.remove();
}

/** @param {Element} old @param {Element} wanted */
function update(old, wanted) {
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The content policy allows a style only through this property.
    if (name === "style" && old instanceof HTMLElement) old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  show(old, [...wanted.childNodes]);
}
