// The buttons that operate on gpulb, and their results.

import { perform } from "./api.js";
import { element, find } from "./parts.js";

const MOST_RESULTS = 20;

/**
 * A button that cannot be used still takes the focus, so that a keyboard does not lose its place.
 * @param {string} label @param {string} subject @param {Record<string, string>} query
 * @param {{question?: string, isUsable?: boolean}} options
 */
export function button(label, subject, query, { question = "", isUsable = true } = {}) {
  const made = element("button", "", label);
  Object.assign(made, { ariaLabel: `${label} ${subject}`, ariaDisabled: `${!isUsable}` });
  // The focus stays from Drain to Undrain, and never passes to a button that does something else.
  made.dataset.key = label === "Undrain" ? "Drain" : label;
  Object.assign(made.dataset, { operation: label.toLowerCase(), query: JSON.stringify(query), question });
  return made;
}

/** @param {string} title @param {string} operation @param {Record<string, string>} query */
async function operate(title, operation, query) {
  const [text, close, pressed] = [element("pre", "", "…"), element("button", "", "Close"), document.activeElement];
  const result = element("div", "notice", element("strong", "", title), element("span", "quiet", ` ${new Date().toLocaleTimeString("sv")}`), close, text);
  close.ariaLabel = `Close the result of ${title}`;
  close.addEventListener("click", () => {
    result.remove();
    if (pressed instanceof HTMLElement) pressed.focus({ preventScroll: true });
  });
  find("#results").prepend(result);
  find("#results").children[MOST_RESULTS]?.remove();
  try {
    text.textContent = await perform(operation, query, (step) => (text.textContent = `${step}…`));
  } catch (error) {
    text.textContent = error instanceof Error && !(error instanceof TypeError) ? error.message : "gpulb does not answer.";
    result.classList.add("bad");
  }
}

document.addEventListener("click", (/** @type {any} */ { target: { dataset, ariaDisabled, ariaLabel } }) => {
  if (!dataset?.operation || ariaDisabled === "true") return;
  const isBehind = dataset.operation === "restart" && !find("#config-error").hidden;
  const note = isBehind ? " A restart does not apply the config file, which has an error." : "";
  if (!dataset.question || confirm(dataset.question + note)) operate(ariaLabel, dataset.operation, JSON.parse(dataset.query ?? "{}"));
});

document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape") find("#results button")?.click();
});
