// Calls to the server. Whatever goes wrong becomes a sentence.

import { $ } from "./dom.js";

const DEADLINE_SECONDS = 120;
const CUT_OFF = "The answer was cut off on its way here.";

// The same call may well work a moment later.
export class PassingError extends Error {}

export async function ask(route, body, signal) {
  const deadline = AbortSignal.timeout(DEADLINE_SECONDS * 1000);
  try {
    const response = await post(route, body, AbortSignal.any([signal, deadline]));
    return await response.json().catch(() => {
      throw new PassingError(CUT_OFF);
    });
  } catch (error) {
    if (!deadline.aborted) throw error;
    throw new PassingError(`The server gave no answer in ${DEADLINE_SECONDS} seconds.`);
  }
}

// Yields the JSON of each server-sent event.
export async function* stream(route, body, signal) {
  const response = await post(route, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new PassingError(CUT_OFF);
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function post(route, body, signal) {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("This API key is wrong: it is not ASCII.");
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const options = { method: "POST", headers, body: JSON.stringify(body), signal };
  const response = await fetch(`page/${route}`, options).catch(() => {
    throw new PassingError("The server cannot be reached. Check that it still runs.");
  });
  if (response.ok) return response;
  if (response.status === 401 || response.headers.has("www-authenticate")) {
    $("key-field").hidden = false;
    throw new Error(key ? "This API key is wrong." : "This server needs its API key.");
  }
  const answer = await response.json().catch(() => null);
  const message = answer?.error?.message;
  const { status } = response;
  if (!message) {
    throw new PassingError(`A proxy in front of the server answered with status ${status}.`);
  }
  throw status === 429 || status >= 500 ? new PassingError(message) : new Error(message);
}
