// One answer's tokens, and what can be said of them. Nothing here touches the page.

import { number, plural } from "./dom.js";

// Unicode has a picture for each ASCII control character, from U+2400 on.
const FIRST_PICTURE = 0x2400;
const PICTURES = { "\n": "↵", "\t": "⇥" };

export class Tokens {
  #labels = null;

  // `name` says whose tokens these are, as in "the first request".
  constructor(columns, name) {
    this.name = name;
    this.ids = columns.ids ?? [];
    this.texts = columns.texts ?? [];
    this.opening = columns.opening;
    this.broken = new Set(columns.broken);
    this.bytesById = columns.bytes_by_id;
    this.controlIds = new Set(columns.control_ids);
    this.invisible = columns.invisible;
    this.messages = columns.messages;
    this.messageIndices = columns.message_indices;
    this.incomplete = columns.incomplete;
    this.mask = columns.mask;
    this.logprobs = columns.logprobs;
    this.replies = columns.replies;
    this.inherited = columns.inherited;
    this.images = columns.images;
    this.length = this.ids.length;
  }

  // The text of some tokens, as the whole is decoded.
  text(start, end) {
    const texts = this.texts.slice(start, end);
    if (start === 0 && end > 0) texts[0] = this.opening;
    return texts.join("");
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
    const logprob = this.logprobs[index];
    const facts = [
      `Token ${number(index + 1)}`,
      `id ${id}`,
      text && JSON.stringify(text),
      this.#nature(index),
      this.bytesById[id] && `bytes ${this.bytesById[id]}`,
      index === 0 && this.opening !== text && `decoded here as ${JSON.stringify(this.opening)}`,
      ...[...new Set(text)].map((char) => this.invisible[char]),
      this.isControl(index) && "control token",
      this.owner(index),
      this.#training(index),
      typeof logprob === "number" && `logprob ${logprob.toFixed(3)}`,
    ];
    return facts.filter(Boolean).join(" · ");
  }

  // For a token that another sequence of its episode has sampled: that sequence.
  trainedIn(index) {
    return this.inherited.find(({ start, end }) => start <= index && index < end)?.sequence;
  }

  #training(index) {
    const other = this.trainedIn(index);
    if (other !== undefined) return `sampled, and trained on in sequence ${other + 1}`;
    return this.mask.length && (this.mask[index] ? "trained on" : "not trained on");
  }

  // What a token's text alone does not show.
  #nature(index) {
    const bytes = this.bytesById[this.ids[index]];
    const text = this.texts[index];
    if (!bytes) return "no text";
    if (this.broken.has(index)) return "not valid UTF-8";
    if (!isWhole(bytes)) return "part of a character";
    if (text === " ") return "a space";
    return /^ +$/.test(text) && plural(text.length, "space");
  }

  // Which message or reply a token belongs to, if that is known.
  owner(index) {
    const reply = this.replies.findIndex(({ start, end }) => start <= index && index < end);
    if (reply >= 0) return `in reply ${reply + 1}, to request ${this.replies[reply].request_id}`;
    const at = this.messageIndices[index];
    if (at === undefined) return "";
    return at < 0 ? "from the template" : `in message ${at + 1} (${this.messages[at].role})`;
  }

  // The first and the last token of each match. Whatever else a query means, it is also a text.
  find(query, showsIds) {
    if (!query) return [];
    const inText = findText(this.texts, query);
    // A sign such as ↵ is found where it is shown.
    if (/[^ -~]/.test(query)) {
      this.#labels ??= this.texts.map((_, index) => this.label(index));
      return merged(inText, findText(this.#labels, query));
    }
    const byNumber = this.#findNumber(query, showsIds);
    const taken = new Set(byNumber.map(([first]) => first));
    return [...byNumber, ...inText.filter(([first]) => !taken.has(first))];
  }

  // For `id:42` and `#1000`. Where ids are shown, a bare number is an id.
  #findNumber(query, showsIds) {
    const [, key, digits] = query.match(/^(id:|#|) ?([\d,]+)$/) ?? [];
    if (!digits || !(key || showsIds)) return [];
    const value = Number(digits.replaceAll(",", ""));
    if (key === "#") return value >= 1 && value <= this.length ? [[value - 1, value - 1]] : [];
    return this.ids.flatMap((id, index) => (id === value ? [[index, index]] : []));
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

function findText(texts, query) {
  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  let index = -1;
  let end = 0;
  // Matches come in order, so one pass over the tokens places them all.
  const tokenAt = (offset) => {
    while (end <= offset) end += texts[++index].length;
    return index;
  };
  return Array.from(texts.join("").matchAll(pattern), (match) => [
    tokenAt(match.index),
    tokenAt(match.index + match[0].length - 1),
  ]);
}

// Both lists of matches in order, without those of the second that the first has.
function merged(matches, others) {
  const known = new Set(matches.map(String));
  const added = others.filter((match) => !known.has(String(match)));
  return [...matches, ...added].sort(([one], [two]) => one - two);
}

// Whether these bytes, in hex, are whole characters.
function isWhole(hex) {
  const bytes = Uint8Array.from(hex.split(" "), (byte) => parseInt(byte, 16));
  try {
    new TextDecoder("utf-8", { fatal: true }).decode(bytes);
    return true;
  } catch {
    return false;
  }
}

function picture(char) {
  const code = char.codePointAt(0);
  if (code < 0x20) return PICTURES[char] ?? String.fromCharCode(FIRST_PICTURE + code);
  return `‹${code.toString(16).toUpperCase().padStart(4, "0")}›`;
}
