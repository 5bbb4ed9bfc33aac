// The workers' output.

import { read, Refusal } from "./api.js";
import { element, find, show } from "./parts.js";

const MOST_LINES = 500;

/** Replaced whole when the lines begin again. */
let cursor = { gpu: "", started: "", after: 0 };

/** @param {string} gpu @param {string} started */
function beginAgain(gpu, started) {
  cursor = { gpu, started, after: 0 };
  find("#lines").replaceChildren();
}

/** @param {string} text */
function complain(text) {
  show(find("#log-error"), [new Text(text)]);
  find("#log-gpu").ariaInvalid = `${Boolean(text)}`;
}

/** @param {{started: string, gpus: any[]}} status */
export async function drawOutput({ started, gpus }) {
  show(find("#gpu-ids"), gpus.map(({ id }) => new Option("", id)));
  // After a restart, though not after an upgrade, gpulb numbers its lines from the start.
  if (started !== cursor.started) beginAgain(cursor.gpu, started);
  const [asked, { gpu, after }, box] = [cursor, cursor, find("#lines")];
  const answer = await read("logs", { gpu, after: `${after}`, lines: `${MOST_LINES}` }).catch((error) => {
    if (error instanceof Refusal && !error.needsToken) return { refusal: error.message };
    throw error;
  });
  if (asked !== cursor || after !== cursor.after) return;
  complain(answer.refusal ?? "");
  if (answer.refusal) return;
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  if (answer.truncated && after > 0) box.append(element("div", "quiet", "… some lines are left out"));
  for (const line of answer.lines) {
    const tag = `${new Date(line.time).toTimeString().slice(0, 8)} ${line.upstream} GPU ${line.gpu} | `;
    box.append(element("div", "", element("span", "quiet", tag), element("bdi", "", line.text)));
  }
  while (box.childElementCount > MOST_LINES) box.firstChild.remove();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
  cursor.after = answer.next;
}

find("#log-gpu").addEventListener("input", () => beginAgain(find("#log-gpu").value.trim(), cursor.started));
