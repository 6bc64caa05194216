// Chat's Send button. A reply stays, and goes on streaming, until its request is changed.

import { $, plural } from "./dom.js";
import * as input from "./input.js";
import { Reply } from "./reply.js";
import { stream } from "./server.js";

const reply = new Reply($("reply"));
// The request that the reply answers.
let sent = null;
let sending = null;
let sampledIds = [];

export function dropReplyIfChanged() {
  const { body, protocol } = input.pasted("messages");
  if (body === sent?.body && protocol === sent.protocol) return;
  sending?.abort();
  sent = sending = null;
  $("send").textContent = "Send";
  reply.hide();
}

async function send() {
  const controller = (sending = new AbortController());
  sent = input.pasted("messages");
  sampledIds = [];
  $("send").textContent = "Stop";
  $("reply-ids").hidden = true;
  reply.begin();
  reply.showState("Waiting for the engine…");
  let ending;
  try {
    ending = await receive(controller.signal);
  } catch (error) {
    ending = controller.signal.aborted ? "Stopped." : error;
  }
  if (sending !== controller) return; // The request has changed, and the reply is gone.
  sending = null;
  $("send").textContent = "Send";
  $("reply-ids").hidden = !sampledIds.length;
  reply.flagBrokenCalls();
  if (ending instanceof Error) reply.showState(`The reply failed. ${ending.message}`, true);
  else reply.showState(`${plural(sampledIds.length, "token")}. ${ending}`);
}

async function receive(signal) {
  let reason;
  for await (const { choices } of stream("send", sent, signal)) {
    signal.throwIfAborted();
    for (const choice of choices) {
      reply.add(choice.delta ?? { content: choice.text });
      sampledIds.push(...(choice.token_ids ?? []));
      reason = choice.finish_reason ?? reason;
    }
    reply.showState(`${plural(sampledIds.length, "token")}…`);
  }
  return `Finish reason: ${reason}.`;
}

$("send").addEventListener("click", () => {
  if (sending) return sending.abort();
  send();
  $("reply").scrollIntoView({ block: "nearest" });
});
$("reply-ids").addEventListener("click", () => input.showIds(sampledIds));
