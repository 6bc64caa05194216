// What the page says of a request: how it was read, its messages, its examples, and a comparison.

import { $, number, plural } from "./dom.js";
import { note, warning } from "./summary.js";

const MOST_SIGNS = 2;

export function requestNotes(view, tokens) {
  return [
    ...readingNotes(view),
    tokens.incomplete.length &&
      note(`The template leaves out some of ${messagesAt(tokens.incomplete)}, such as reasoning.`),
    view.prompt_count > 1 && note(`This is the first of its ${view.prompt_count} prompts.`),
  ];
}

export function exampleNotes(view) {
  const { examples, chosen, split_causes: causes } = view;
  const split = `This is example ${chosen + 1} of ${examples.length}, since ${listed(causes)}.`;
  return [
    ...readingNotes(view),
    causes.length && note(split),
    note(`The mask covers the ${plural(examples[chosen].trained, "token")} in colour.`),
  ];
}

export function exampleRows({ examples }) {
  if (examples.length < 2) return [];
  return examples.map(({ count, trained, messages }, at) => ({
    title: `Example ${at + 1}`,
    about: `Trains on ${messagesAt(messages)}`,
    figure: `${number(trained)} of ${plural(count, "token")}`,
  }));
}

export function messageRows(tokens) {
  const { messages, messageIndices, length: total } = tokens;
  if (!messages.length) return [];
  const row = (at, title, about, count) => {
    return { title, about, count, total, first: () => messageIndices.indexOf(at) };
  };
  const rest = messages.reduce((left, { count }) => left - count, total);
  return [
    row(-1, "Template", "Tools, headers and markers", rest),
    ...messages.map(({ role, preview, count }, at) => row(at, `${at + 1} ${role}`, preview, count)),
  ];
}

export function comparisonNotes(views, first, second, shared) {
  const [one, two] = views.map(({ protocol }) => titleOf(protocol));
  return [
    note(parting(first, second, shared)),
    views[0].cache_salt !== views[1].cache_salt &&
      warning("Their values of cache_salt differ, so a prefix cache shares nothing between them."),
    ...warnings(views[0], "The first request: "),
    ...warnings(views[1], "The second request: "),
    note(one === two ? `Both are read as ${one}.` : `They are read as ${one} and ${two}.`, "soft"),
  ];
}

function readingNotes(view) {
  const signs = view.signs.length ? `, going by ${listed(view.signs.slice(0, MOST_SIGNS))}` : "";
  return [note(`Read as ${titleOf(view.protocol)}${signs}.`, "soft"), ...warnings(view, "")];
}

function warnings({ refusal, rival, left_out: leftOut }, prefix) {
  const sentences = [
    refusal && `The server would refuse this request. ${refusal}`,
    rival &&
      `It may be for ${titleOf(rival.protocol)}, whose prompt differs and has ` +
        `${plural(rival.count, "token")}. Set "Read as" to choose.`,
    ...leftOut,
  ];
  return sentences.filter(Boolean).map((sentence) => warning(prefix + sentence));
}

function parting(first, second, shared) {
  if (shared === first.length && shared === second.length) return "The two prompts are the same.";
  const start = `They share their first ${plural(shared, "token")}.`;
  if (shared === first.length) return `${start} The second goes on from the whole of the first.`;
  if (shared === second.length) return `${start} The first goes on from the whole of the second.`;
  const place = [`They part at token ${number(shared + 1)}`, second.owner(shared)];
  const token = (tokens) => `id ${tokens.ids[shared]} ${JSON.stringify(tokens.texts[shared])}`;
  const difference =
    first.ids[shared] === second.ids[shared]
      ? "their images differ"
      : `${token(first)} against ${token(second)}`;
  return `${start} ${place.filter(Boolean).join(", ")}: ${difference}.`;
}

function titleOf(protocol) {
  return $("protocol").querySelector(`[value="${protocol}"]`).textContent;
}

function messagesAt(indices) {
  const numbers = listed(indices.map((index) => String(index + 1)));
  return indices.length === 1 ? `message ${numbers}` : `messages ${numbers}`;
}

function listed(words) {
  return new Intl.ListFormat("en-GB").format(words);
}
