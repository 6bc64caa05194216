// A reply as reasoning, content and calls: parsed from a pasted output, or as an engine streams it.

import { $, element, plural } from "./dom.js";
import * as input from "./input.js";
import { stream } from "./server.js";

// The element that holds each part's text, by the part's name.
const parts = new Map();
let sending = null;
let sampledIds = [];

export function hideReply() {
  sending?.abort();
  sending = null;
  parts.clear();
  sampledIds = [];
  $("reply-parts").replaceChildren();
  $("reply").hidden = $("reply-ids").hidden = true;
  $("send").textContent = "Send";
}

export function showParsed({ message, finish_reason: reason }) {
  begin();
  add({ ...message, tool_calls: message.tool_calls.map((call, index) => ({ ...call, index })) });
  flagBrokenCalls();
  showState(`Finish reason: ${reason}.`);
}

async function send() {
  begin();
  const controller = (sending = new AbortController());
  $("send").textContent = "Stop";
  showState("Waiting for the engine…");
  let ending;
  try {
    ending = await receive(controller.signal);
  } catch (error) {
    ending = controller.signal.aborted ? "Stopped." : error;
  }
  if (sending !== controller) return; // The input has changed, and the reply is gone.
  sending = null;
  $("send").textContent = "Send";
  $("reply-ids").hidden = !sampledIds.length;
  flagBrokenCalls();
  if (ending instanceof Error) showState(`The reply failed. ${ending.message}`, true);
  else showState(`${plural(sampledIds.length, "token")}. ${ending}`);
}

async function receive(signal) {
  let reason;
  for await (const { choices } of stream("send", input.pasted("messages"), signal)) {
    signal.throwIfAborted();
    for (const choice of choices) {
      add(choice.delta ?? { content: choice.text });
      sampledIds.push(...(choice.token_ids ?? []));
      reason = choice.finish_reason ?? reason;
    }
    showState(`${plural(sampledIds.length, "token")}…`);
  }
  return `Finish reason: ${reason}.`;
}

function begin() {
  hideReply();
  $("reply").hidden = false;
}

function showState(text, isBad = false) {
  $("reply-state").textContent = text;
  $("reply-state").className = isBad ? "bad" : "soft";
}

function add({ reasoning, content, tool_calls: calls }) {
  const box = $("reply-parts");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  if (reasoning) part("reasoning", "Reasoning").append(reasoning);
  if (content) part("content", "Content").append(content);
  for (const { index, function: called } of calls ?? []) {
    part(`call ${index}`, `Call to ${called.name}`).append(called.arguments ?? "");
  }
  if (sending && isAtEnd) box.scrollTop = box.scrollHeight;
}

function part(name, title) {
  if (!parts.has(name)) {
    parts.set(name, element("pre"));
    $("reply-parts").append(element("h2", title), parts.get(name));
  }
  return parts.get(name);
}

function flagBrokenCalls() {
  for (const [name, text] of parts) {
    try {
      if (name.startsWith("call")) JSON.parse(text.textContent);
    } catch {
      text.after(element("p", "These arguments are not valid JSON.", "bad"));
    }
  }
}

$("send").addEventListener("click", () => {
  if (sending) return sending.abort();
  send();
  $("reply").scrollIntoView({ block: "nearest" });
});
$("reply-ids").addEventListener("click", () => input.showIds(sampledIds));
