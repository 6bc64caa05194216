// After each edit, this asks the server about the input, and shows the answer.

import { $, number, plural } from "./dom.js";
import * as input from "./input.js";
import { hideReply, showParsed } from "./reply.js";
import { Search } from "./search.js";
import { ask, PassingError } from "./server.js";
import * as summary from "./summary.js";
import { TokenList } from "./token_list.js";
import { Tokens } from "./tokens.js";

const PAUSE_MS = 150;
// An answer that takes longer than this leaves the old one marked as out of date meanwhile.
const SLOW_MS = 600;

const list = new TokenList($("tokens"), showDetail);
const otherList = new TokenList($("other-tokens"), showDetail);
const listsInSight = () => [list, otherList].filter((each) => each.tokens && !each.box.hidden);
const search = new Search(listsInSight);
// The list in which a token was last chosen.
let activeList = list;
let pause;
let asking;

// For each kind of input: how to ask for its views, and how to show them.
const KINDS = {
  text: {
    ask: (signal) => [ask("text", { text: input.text("text") }, signal)],
    show: showPlain,
  },
  ids: {
    ask: (signal) => [ask("ids", { ids: input.ids() }, signal)],
    show: showPlain,
  },
  chat: {
    ask: (signal) => [
      ask("request", { ...input.pasted("messages"), training: $("training").checked }, signal),
    ],
    show: showRequest,
  },
  compare: {
    ask: (signal) => [
      ask("request", input.pasted("messages"), signal).catch(blame("first")),
      ask("request", input.pasted("other"), signal).catch(blame("second")),
    ],
    show: showComparison,
  },
  output: {
    ask: (signal) => [
      ask("output", { ...input.pasted("messages"), output: input.text("output") }, signal),
    ],
    show: showOutput,
  },
};

function blame(which) {
  return (error) => {
    if (!(error instanceof PassingError)) error.message = `The ${which} request: ${error.message}`;
    throw error;
  };
}

function showPlain(view) {
  list.show(new Tokens(view.tokens));
  summary.showCount(list.tokens.length, view.max_model_len, true);
}

function showRequest(view) {
  const tokens = new Tokens(view.tokens);
  const isNewMask = tokens.mask.length && !list.tokens?.mask.length;
  list.show(tokens, (index) => tokens.mask[index] === 0);
  summary.showCount(tokens.length, view.max_model_len, !tokens.mask.length);
  summary.showNotes(summary.requestNotes(view, tokens));
  summary.showShares(tokens, (index) => list.goTo(index));
  if (isNewMask) list.goTo(tokens.mask.indexOf(1));
}

function showComparison(...views) {
  const [first, second] = views.map((view) => new Tokens(view.tokens));
  const shared = first.sharedWith(second);
  summary.showCount(0, null, false);
  $("count").textContent = `${number(first.length)} and ${plural(second.length, "token")}`;
  summary.showNotes(summary.comparisonNotes(views, first, second, shared));
  list.show(first, (index) => index < shared);
  otherList.show(second, (index) => index < shared);
  otherList.goTo(shared);
  list.goTo(shared);
}

function showOutput({ tokens, reply }) {
  list.show(new Tokens(tokens), (index) => index >= reply.count);
  summary.showCount(list.tokens.length, null, false);
  summary.showNotes([
    reply.count < list.tokens.length &&
      summary.warning(`The reply ends at token ${number(reply.count)}, so the rest is not read.`),
    reply.lacks_tools &&
      summary.warning("The request offers no tools, so the server would leave calls as content."),
  ]);
  showParsed(reply);
}

function showDetail(chosen) {
  activeList = chosen;
  const { tokens, selected, isPinned } = chosen;
  const pin = isPinned ? " · pinned" : "";
  $("detail").textContent = tokens.length ? tokens.describe(selected) + pin : "";
}

function markStale(isStale) {
  $("result").classList.toggle("stale", isStale);
  $("stale").hidden = !(isStale && list.tokens);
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
  otherList.box.hidden = views.length < 2;
  summary.showNotes([]);
  summary.showShares(null);
  kind.show(...views);
  search.update();
  showDetail(list);
}

async function refresh() {
  asking?.abort();
  const { signal } = (asking = new AbortController());
  const kind = KINDS[input.kind()];
  const slow = setTimeout(() => signal.aborted || markStale(true), SLOW_MS);
  input.save();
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
  if (target.name === "kind") {
    list.isPinned = false;
    list.selected = list.box.scrollTop = 0;
  }
  asking?.abort();
  hideReply();
  input.showFields();
  clearTimeout(pause);
  pause = setTimeout(refresh, PAUSE_MS);
}

// `navigator.clipboard` is missing on a plain HTTP origin, where most of these servers run.
function copyIds() {
  if (!activeList.tokens) return;
  const write = (event) => setClipboard(event, activeList.idList());
  document.addEventListener("copy", write);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", write);
  $("detail").textContent = isCopied
    ? `Copied ${plural(activeList.tokens.length, "id")}.`
    : "The browser did not allow copying.";
}

function setClipboard(event, text) {
  event.clipboardData.setData("text/plain", text);
  event.preventDefault();
}

document.addEventListener("copy", (event) => {
  const focused = listsInSight().find(({ box }) => box === document.activeElement);
  if (focused) setClipboard(event, focused.copied(getSelection()));
});
$("copy").addEventListener("click", copyIds);
$("show-ids").addEventListener("change", ({ target }) => {
  list.showIds(target.checked);
  otherList.showIds(target.checked);
});
$("retry").addEventListener("click", refresh);
$("input").addEventListener("input", onEdit);
$("input").addEventListener("submit", (event) => event.preventDefault());
addEventListener("pagehide", input.save);

input.restore();
input.showFields();
refresh();
