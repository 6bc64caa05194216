// What stands above the tokens: the count, the notes, and each message's share.

import { $, element, number, plural } from "./dom.js";

// The meter turns yellow once this much of the context is taken.
const NEARLY_FULL = 0.9;

// `needsReply` is false where nothing is generated after the tokens.
export function showCount(count, limit, needsReply) {
  const most = limit - Number(needsReply);
  let text = limit ? `${number(count)} of ${number(limit)} tokens` : plural(count, "token");
  if (limit && count > limit) text += `: ${number(count - limit)} too many`;
  else if (limit && count > most) text += ": no room for a reply";
  else if (limit && needsReply) text += `: ${number(limit - count)} left`;
  $("count").textContent = text;
  $("count").classList.toggle("bad", Boolean(limit) && count > most);
  $("meter").hidden = !limit;
  if (limit) {
    // The maximum is past the limit, since a value must exceed `high` to turn the meter red.
    const levels = { max: limit + 1, high: most + 0.5, low: most * NEARLY_FULL, optimum: 0 };
    Object.assign($("meter"), { ...levels, value: count });
  }
}

export const note = (text) => element("li", text);

export const warning = (text) => element("li", text, "bad");

export function showNotes(notes) {
  $("notes").replaceChildren(...notes.filter(Boolean));
}

export function requestNotes(view, tokens) {
  const protocol = $("protocol").querySelector(`[value="${view.protocol}"]`).textContent;
  const trained = tokens.mask.filter(Boolean).length;
  return [
    element("li", `Read as ${protocol}.`, "soft"),
    view.refusal && warning(`The server would refuse this request. ${view.refusal}`),
    view.prompt_count > 1 && note(`This is the first of its ${view.prompt_count} prompts.`),
    trained && note(`The mask covers the ${plural(trained, "token")} in colour.`),
  ];
}

export function comparisonNotes(views, first, second, shared) {
  return [
    note(parting(first, second, shared)),
    views[0].cache_salt !== views[1].cache_salt &&
      warning("Their values of cache_salt differ, so a prefix cache shares nothing between them."),
    views[0].refusal && warning(`The server would refuse the first. ${views[0].refusal}`),
    views[1].refusal && warning(`The server would refuse the second. ${views[1].refusal}`),
  ];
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

// `goTo(index)` is called with the first token of a message that is chosen.
export function showShares(tokens, goTo) {
  const messages = tokens?.messages ?? [];
  $("shares").hidden = !messages.length;
  if (!messages.length) return;

  function row(at, title, { preview, count }) {
    const share = `${Math.round((100 * count) / tokens.length)}%`;
    const button = element("button");
    button.append(
      element("span", title),
      element("span", preview, "soft"),
      element("span", `${number(count)} · ${share}`),
    );
    button.style.setProperty("--share", share);
    button.disabled = !count;
    button.addEventListener("click", () => goTo(tokens.messageIndices.indexOf(at)));
    return button;
  }

  const count = messages.reduce((rest, message) => rest - message.count, tokens.length);
  $("share-list").replaceChildren(
    row(-1, "Template", { preview: "Tools, headers and markers", count }),
    ...messages.map((message, at) => row(at, `${at + 1} ${message.role}`, message)),
  );
}
