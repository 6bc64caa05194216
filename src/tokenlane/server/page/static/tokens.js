// One answer's tokens, and what can be said of them. Nothing here touches the page.

import { number } from "./dom.js";

// Unicode has a picture for each ASCII control character, from U+2400 on.
const FIRST_PICTURE = 0x2400;
const PICTURES = { "\n": "↵", "\t": "⇥" };

export class Tokens {
  #joined = null;

  constructor(columns) {
    this.ids = columns.ids;
    this.texts = columns.texts;
    this.bytesById = columns.bytes_by_id;
    this.controlIds = new Set(columns.control_ids);
    this.invisible = columns.invisible;
    this.messages = columns.messages;
    this.messageIndices = columns.message_indices;
    this.mask = columns.mask;
    this.images = columns.images;
    this.length = this.ids.length;
  }

  isControl(index) {
    return this.controlIds.has(this.ids[index]);
  }

  // A token's text, with something to see for every character.
  label(index) {
    const text = this.texts[index];
    if (!text) return "·";
    const shown = text.replace(/[^ -~]/gu, (char) => (this.invisible[char] ? picture(char) : char));
    return /^\p{M}/u.test(shown) ? `◌${shown}` : shown;
  }

  describe(index) {
    const id = this.ids[index];
    const text = this.texts[index];
    const facts = [
      `Token ${number(index + 1)}`,
      `id ${id}`,
      text ? JSON.stringify(text) : "part of a character",
      `bytes ${this.bytesById[id]}`,
      ...[...new Set(text)].map((char) => this.invisible[char]),
      this.isControl(index) && "control token",
      this.owner(index),
      this.mask.length && (this.mask[index] ? "trained on" : "not trained on"),
    ];
    return facts.filter(Boolean).join(" · ");
  }

  // Which message a token belongs to, if that is known.
  owner(index) {
    const at = this.messageIndices[index];
    if (at === undefined) return "";
    return at < 0 ? "from the template" : `in message ${at + 1} (${this.messages[at].role})`;
  }

  // The first and the last token of each match for `id:42`, `#1000` or any text.
  find(query) {
    const [, key, digits] = query.match(/^(id:|#) ?([\d,]+)$/) ?? [];
    const value = Number(digits?.replaceAll(",", ""));
    if (key === "#") return value >= 1 && value <= this.length ? [[value - 1, value - 1]] : [];
    if (key) return this.ids.flatMap((id, index) => (id === value ? [[index, index]] : []));
    return query ? this.#findText(query) : [];
  }

  #findText(query) {
    this.#joined ??= this.texts.join("");
    const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
    let index = -1;
    let end = 0;
    // Matches come in order, so one pass over the tokens places them all.
    const tokenAt = (offset) => {
      while (end <= offset) end += this.texts[++index].length;
      return index;
    };
    return Array.from(this.#joined.matchAll(pattern), (match) => [
      tokenAt(match.index),
      tokenAt(match.index + match[0].length - 1),
    ]);
  }

  // How many tokens both begin with. Two images can have the same ids, and still differ.
  sharedWith(other) {
    const most = Math.min(this.length, other.length);
    let count = 0;
    while (
      count < most &&
      this.ids[count] === other.ids[count] &&
      this.images[count] === other.images[count]
    ) {
      count++;
    }
    return count;
  }
}

function picture(char) {
  const code = char.codePointAt(0);
  if (code < 0x20) return PICTURES[char] ?? String.fromCharCode(FIRST_PICTURE + code);
  return `‹${code.toString(16).toUpperCase().padStart(4, "0")}›`;
}
