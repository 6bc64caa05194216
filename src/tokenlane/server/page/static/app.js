// After each edit, this asks the server about the input, and shows the answer.

import * as boxes from "./boxes.js";
import { $ } from "./dom.js";
import * as input from "./input.js";
import { clear, KINDS } from "./kinds.js";
import { dropReplyIfChanged } from "./send.js";
import { PassingError } from "./server.js";

const PAUSE_MS = 150;
// An answer that takes longer than this leaves the old one marked as out of date meanwhile.
const SLOW_MS = 600;

let pause;
let asking;

function markStale(isStale) {
  $("result").classList.toggle("stale", isStale);
  $("parts").classList.toggle("stale", isStale);
  $("stale").hidden = !(isStale && boxes.list.tokens.length);
}

function report(error) {
  $("fault").hidden = !error;
  $("error").textContent = error?.message ?? "";
  $("retry").hidden = !(error instanceof PassingError);
  markStale(Boolean(error));
}

function show(kind, views) {
  $("model").textContent = views[0].model;
  $("send").hidden = !views[0].has_engine;
  boxes.prepare(views.length);
  kind.show(...views);
  boxes.setOutOfDate(false);
  boxes.settle();
}

function showNothing() {
  boxes.prepare(1);
  clear();
  boxes.settle();
  report(null);
}

async function refresh() {
  asking?.abort();
  const { signal } = (asking = new AbortController());
  const kind = KINDS[input.kind()];
  const slow = setTimeout(() => signal.aborted || markStale(true), SLOW_MS);
  input.save();
  boxes.setOutOfDate(true);
  try {
    const views = await Promise.all(kind.ask(signal));
    signal.throwIfAborted();
    show(kind, views);
    report(null);
  } catch (error) {
    if (!signal.aborted) report(error);
  } finally {
    clearTimeout(slow);
  }
}

function onEdit({ target }) {
  asking?.abort();
  clearTimeout(pause);
  dropReplyIfChanged();
  if (target.name === "kind") return start();
  boxes.setOutOfDate(true);
  pause = setTimeout(refresh, PAUSE_MS);
}

function start() {
  input.showFields();
  showNothing();
  refresh();
}

$("retry").addEventListener("click", refresh);
$("input").addEventListener("input", onEdit);
$("input").addEventListener("submit", (event) => {
  event.preventDefault();
  refresh();
});
addEventListener("pagehide", input.save);

input.restore();
start();
