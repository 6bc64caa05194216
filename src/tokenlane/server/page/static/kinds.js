// For each kind of input: how to ask the server for its views, and how to show them.

import { list, otherList } from "./boxes.js";
import { showChoices } from "./choices.js";
import { $, number, plural } from "./dom.js";
import { episodeNotes, replyRows, sequenceRows } from "./episode.js";
import { readIds } from "./ids.js";
import * as input from "./input.js";
import { Reply } from "./reply.js";
import * as request from "./request.js";
import { ask, PassingError } from "./server.js";
import { note, showCount, showNotes, showShares, warning } from "./summary.js";
import { Tokens } from "./tokens.js";

const parsed = new Reply($("parsed"));
// The example that was chosen last, and the sequence, with the episode that it belongs to.
let example = 0;
let sequence = { id: "", index: 0 };
// What `goToOnce` was last told is shown.
let visited = null;

export const KINDS = {
  text: {
    ask: (signal) => [ask("text", { text: input.text("text") }, signal)],
    show: showText,
  },
  ids: { ask: (signal) => [askForIds(signal)], show: showIds },
  chat: {
    ask: (signal) => [askForRequest(signal)],
    show: (view) => (view.examples.length ? showExample(view) : showRequest(view)),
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
  episode: { ask: (signal) => [askForEpisode(signal)], show: showEpisode },
};

// Takes away what one kind has shown, so that it is never taken for another's.
export function clear() {
  visited = null;
  parsed.hide();
  showParts([]);
  showNotes([]);
  showShares([]);
  $("count").textContent = "";
  $("meter").hidden = true;
  list.clear();
}

async function askForIds(signal) {
  const { ids, listCount } = readIds($("ids").value);
  return { ...(await ask("ids", { ids }, signal)), listCount };
}

function askForRequest(signal) {
  const body = { ...input.pasted("messages"), training: input.isTraining(), example };
  return ask("request", body, signal);
}

async function askForEpisode(signal) {
  const id = input.episodeId();
  if (id !== sequence.id) sequence = { id, index: 0 };
  return { ...(await ask("episode", { id, sequence: sequence.index }, signal)), id };
}

function blame(which) {
  return (error) => {
    if (!(error instanceof PassingError)) error.message = `The ${which} request: ${error.message}`;
    throw error;
  };
}

function showText(view) {
  list.show(new Tokens(view.tokens, "the text"));
  showCount(list.tokens.length, view.max_model_len, true);
}

function showIds(view) {
  list.show(new Tokens(view.tokens, "the pasted list"));
  showCount(list.tokens.length, view.max_model_len, true);
  showNotes([view.listCount > 1 && note(`The ${view.listCount} lists are shown end to end.`)]);
}

function showRequest(view) {
  const tokens = new Tokens(view.tokens, "the prompt");
  visited = null;
  list.show(tokens);
  showCount(tokens.length, view.max_model_len, true);
  showNotes(request.requestNotes(view, tokens));
  showShares(request.messageRows(tokens), "Tokens by message", (index) => list.goTo(index));
  showParts([]);
}

function showExample(view) {
  const tokens = new Tokens(view.tokens, `example ${view.chosen + 1}`);
  list.show(tokens, (index) => ({ muted: !tokens.mask[index] }));
  showCount(tokens.length, view.max_model_len, false);
  showNotes(request.exampleNotes(view));
  showShares(request.messageRows(tokens), "Tokens by message", (index) => list.goTo(index));
  showParts(request.exampleRows(view), view.chosen, (index) => (example = index));
  goToOnce(tokens.name, tokens.mask.indexOf(1));
}

function showComparison(...views) {
  const first = new Tokens(views[0].tokens, "the first request");
  const second = new Tokens(views[1].tokens, "the second request");
  const shared = first.sharedWith(second);
  showCount(0, null, false);
  $("count").textContent = `${number(first.length)} and ${plural(second.length, "token")}`;
  showNotes(request.comparisonNotes(views, first, second, shared));
  list.show(first, (index) => ({ muted: index < shared }));
  otherList.show(second, (index) => ({ muted: index < shared }));
  otherList.goTo(shared);
  list.goTo(shared);
}

function showOutput(view) {
  const { reply } = view;
  list.show(new Tokens(view.tokens, "the output"), (index) => ({ muted: index >= reply.count }));
  showCount(list.tokens.length, null, false);
  showNotes([
    reply.count < list.tokens.length &&
      warning(`The reply ends at token ${number(reply.count)}, so the rest is not read.`),
    reply.lacks_tools &&
      warning("The request offers no tools, so the server would leave calls as content."),
    ...view.left_out.map((sentence) => warning(sentence)),
  ]);
  parsed.showWhole(reply);
}

function showEpisode(view) {
  const tokens = new Tokens(view.tokens, `sequence ${view.chosen + 1}`);
  const fork = view.sequences[view.chosen]?.fork;
  list.show(tokens, (index) => ({
    muted: !tokens.mask[index],
    inherited: tokens.trainedIn(index) !== undefined,
    fork: index === fork?.position,
  }));
  showCount(tokens.length, null, false);
  showNotes(episodeNotes(view, tokens));
  showShares(replyRows(tokens), "Replies", (index) => list.goTo(index));
  showParts(sequenceRows(view), view.chosen, (index) => (sequence.index = index));
  if (!tokens.length) $("count").textContent = "";
  else goToOnce(`${view.id} ${tokens.name}`, fork?.position ?? tokens.mask.indexOf(1));
}

// The examples of a conversation, or the sequences of an episode.
function showParts(rows, chosen, onChoose) {
  $("parts").hidden = !rows.length;
  showChoices($("parts"), rows, chosen, onChoose);
}

// Goes to a token when something is first shown. After that, the user's own place is kept.
function goToOnce(name, index) {
  if (name !== visited) list.startAt(index);
  visited = name;
}
