// Talks to the admin port. The token lasts as long as the tab.

const TOKEN = "gpulb-token";
const PATIENCE_MS = 3000;

export class Refusal extends Error {
  /** @param {Response} response @param {string} message */
  constructor(response, message) {
    super(message);
    this.needsToken = response.status === 401;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** A header cannot hold a control character, and nor can a right token. @param {string} token */
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.trim().replace(/\p{Cc}/gu, "\ufffd"));

/** @param {string} route @param {Record<string, string>} query @param {RequestInit} options */
async function send(route, query, options) {
  const headers = new Headers(options.headers);
  // A header holds bytes, and gpulb compares them with the token's UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(TOKEN) ?? ""));
  if (token) headers.set("authorization", `Bearer ${token}`);
  const response = await fetch(`api/${route}?${new URLSearchParams(query)}`, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response, body.error ?? `HTTP ${response.status}`);
}

/** @param {string} route @param {Record<string, string>} query */
export async function read(route, query = {}) {
  return (await send(route, query, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/**
 * Gives what was done, or throws why not.
 * @param {string} operation @param {Record<string, string>} query @param {(step: string) => void} onProgress
 * @returns {Promise<string>}
 */
export async function perform(operation, query, onProgress) {
  const response = await send(operation, query, { method: "POST", headers: { accept: "application/x-ndjson" } });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", chunk; (chunk = (await reader?.read())?.value) !== undefined; ) {
    const lines = (unread + chunk).split("\n");
    unread = lines.pop() ?? "";
    for (const { progress, done, error } of lines.map((line) => JSON.parse(line))) {
      if (error) throw new Error(error);
      if (done) return done;
      onProgress(progress);
    }
  }
  throw new Error(`gpulb went away before the ${operation} was done`);
}
