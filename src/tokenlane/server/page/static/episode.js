// What the page says of an episode's sequences, forks and replies.

import { number, plural } from "./dom.js";
import { note } from "./summary.js";

// Each goes on from "The request".
const CAUSES = {
  retry: "repeated an earlier conversation",
  choice: "asked for several replies",
  edit: "had a changed history",
  new_conversation: "had no earlier reply in it",
  options: "had tools or template variables that change the earlier prompt",
  template: "made the template rewrite an earlier turn",
  length: "did not fit the context with the sampled ids",
  cut: "followed a reply that was cut inside a second call",
};

export function sequenceRows({ sequences }) {
  return sequences.map(({ count, replies, fork }, at) => ({
    title: `Sequence ${at + 1}`,
    about: fork ? `${parting(fork)} Cause: ${fork.cause}.` : "",
    figure: `${plural(count, "token")} · ${plural(replies, "reply", "replies")}`,
  }));
}

export function episodeNotes({ id, sequences, chosen }, tokens) {
  if (!id) return [note("Type the id under which an episode was opened.", "soft")];
  if (!sequences.length) return [note("This episode is open, and has no reply yet.")];
  const { fork } = sequences[chosen];
  const sampled = plural(tokens.mask.filter(Boolean).length, "sampled token");
  return [
    note(`Sequence ${chosen + 1} of ${sequences.length} trains on the ${sampled} in colour.`),
    fork && note(`${parting(fork)} The request ${CAUSES[fork.cause]}.`),
    tokens.inherited.length && note("Dotted tokens were sampled in another sequence."),
  ];
}

export function replyRows(tokens) {
  return tokens.replies.map(({ start, end, finish_reason: reason }, at) => ({
    title: `Reply ${at + 1} · ${reason}`,
    about: tokens.text(start, Math.min(end, start + 40)),
    count: end - start,
    total: tokens.length,
    first: () => start,
  }));
}

function parting({ sequence, position, own, other }) {
  const name = `sequence ${sequence + 1}`;
  if (!own && !other) return `It has the same tokens as ${name}.`;
  if (!own) return `It has only the first ${plural(position, "token")} of ${name}.`;
  const place = `token ${number(position + 1)}`;
  if (!other) return `It goes on from the end of ${name} at ${place}, with ${named(own)}.`;
  return `It parts from ${name} at ${place}: ${named(own)} against ${named(other)}.`;
}

function named({ id, text }) {
  return text ? `id ${id} ${JSON.stringify(text)}` : `id ${id}`;
}
