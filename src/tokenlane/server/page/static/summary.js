// What stands above the tokens: the count, the notes, and the share of each message or reply.

import { showChoices } from "./choices.js";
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

export const note = (text, className = "") => element("li", text, className);

export const warning = (text) => note(text, "bad");

export function showNotes(notes) {
  $("notes").replaceChildren(...notes.filter(Boolean));
}

// A row has a `title`, an `about`, its `count` of the `total` tokens, and `first()` for its start.
export function showShares(rows, heading, goTo) {
  $("shares").hidden = !rows.length;
  $("shares-heading").textContent = heading;
  const choices = rows.map(({ title, about, count, total }) => {
    const share = `${Math.round((100 * count) / total)}%`;
    return { title, about, share, figure: `${number(count)} · ${share}`, isDisabled: !count };
  });
  showChoices($("share-list"), choices, -1, (at) => goTo(rows[at].first()));
}
