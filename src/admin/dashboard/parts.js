// The pieces that the page is made of. Strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";
const POINTS = 300;
const CHART_HEIGHT = 100;
const NONE = "–";
/** @type {Record<string, string>} */
const TONES = { ready: "good", ok: "good", unhealthy: "bad", backoff: "bad", lost: "bad", faulted: "bad" };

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
      if (value == null) return "";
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
  return seconds < 1 ? `${rate(seconds * 1000)} ms` : `${rate(seconds)} s`;
}

/** @param {Record<string, number>} counts */
export function reasons(counts) {
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  const largest = Object.entries(counts).sort((a, b) => b[1] - a[1]).slice(0, 2);
  return largest.map(([reason, count]) => element("div", "", `${reason} ${Math.round((100 * count) / total)}%`));
}

/**
 * Changes only what differs, so that a click, the focus and a selection survive each refresh.
 * @param {Node} shown @param {Node[]} wanted
 */
export function show(shown, wanted) {
  while (shown.childNodes.length > wanted.length) shown.lastChild?.remove();
  wanted.forEach((node, at) => {
    const old = shown.childNodes[at];
    if (!old) shown.appendChild(node);
    else if (old.isEqualNode(node)) return;
    else if (old.hasChildNodes() && old.cloneNode().isEqualNode(node.cloneNode())) show(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
}
