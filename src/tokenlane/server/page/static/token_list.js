// A scrolling box of tokens. It works out every row, and makes elements only for those in sight.

import { element } from "./dom.js";
import { Highlight } from "./highlight.js";
import { Tokens } from "./tokens.js";

// These two are as in page.css.
const ROW_HEIGHT = 24;
const TOKEN_PADDING = 2;
const SPARE_ROWS = 8;
const CONTEXT_ROWS = 3;

export class TokenList {
  tokens = new Tokens({});
  selected = 0;
  // Once a token is chosen by a click or a key, pointing at another no longer selects it.
  isPinned = false;
  showsIds = false;
  #marksOf = () => ({});
  #found = [-1, -1];
  // The first token of each row, and then the number of tokens.
  #rowStarts = [0];
  #rows = new Map();
  #laidOutWidth = 0;
  #highlight;

  // `onSelect(list)` is called whenever the user chooses a token.
  constructor(box, onSelect) {
    this.box = box;
    this.sheet = box.appendChild(element("div"));
    this.onSelect = onSelect;
    this.#highlight = new Highlight(box, (x, y) => this.#spanAt(x, y));
    Object.assign(box, { role: "listbox", tabIndex: 0, ariaOrientation: "horizontal" });
    box.addEventListener("scroll", () => this.#draw());
    box.addEventListener("keydown", (event) => this.#onKey(event));
    box.addEventListener("click", (event) => this.#onClick(event));
    box.addEventListener("pointermove", (event) => this.#onPoint(event));
    new ResizeObserver(() => this.#onResize()).observe(box);
  }

  // `marksOf(index)` says which further classes of page.css a token has, as in `{ muted: true }`.
  show(tokens, marksOf = () => ({})) {
    this.tokens = tokens;
    this.#marksOf = marksOf;
    this.#found = [-1, -1];
    this.selected = this.#clamped(this.selected);
    this.#layOut();
  }

  clear() {
    this.isPinned = false;
    this.show(new Tokens({}));
  }

  showIds(showsIds) {
    this.showsIds = showsIds;
    this.#keepingPlace(() => this.#layOut());
  }

  // Underlines the tokens from `first` to `last`.
  markFound(first, last) {
    this.#found = [first, last];
    this.#redraw();
  }

  // Pins a token, and puts it near the top, so that what follows it is in sight.
  startAt(index) {
    this.box.scrollTop = (this.#rowOf(this.#clamped(index)) - CONTEXT_ROWS) * ROW_HEIGHT;
    this.goTo(index);
  }

  // Pins a token, and brings it into sight.
  goTo(index, isCentered = true) {
    this.isPinned = true;
    const top = this.#rowOf(this.#clamped(index)) * ROW_HEIGHT;
    const room = this.box.clientHeight - 1.5 * ROW_HEIGHT;
    const { scrollTop } = this.box;
    if (top < scrollTop || top > scrollTop + room) {
      if (isCentered) this.box.scrollTop = top - room / 2;
      else this.box.scrollTop = top < scrollTop ? top : top - room;
    }
    this.#draw();
    this.#select(index);
  }

  // The start and the end of the highlighted tokens, or null if there are none.
  highlighted() {
    const [first, last] = this.#highlight.ends() ?? [];
    if (!first) return null;
    const start = first.isOpen ? 0 : indexOf(first.span);
    return [start, last.isOpen ? this.tokens.length : indexOf(last.span) + 1];
  }

  idList(start, end) {
    return `[${this.tokens.ids.slice(start, end).join(", ")}]`;
  }

  #label(index) {
    return this.showsIds ? ` ${this.tokens.ids[index]} ` : this.tokens.label(index);
  }

  #layOut() {
    const { ids, texts, length } = this.tokens;
    const measure = measurer(getComputedStyle(this.box));
    const widths = new Map();
    const room = (this.#laidOutWidth = this.sheet.clientWidth);
    const starts = [];
    let used = Infinity;
    for (let index = 0; index < length; index++) {
      const key = this.showsIds ? ids[index] : texts[index];
      if (!widths.has(key)) widths.set(key, measure(this.#label(index)) + TOKEN_PADDING);
      const width = widths.get(key);
      if (used + width > room) {
        starts.push(index);
        used = 0;
      }
      used += texts[index].includes("\n") ? Infinity : width;
    }
    this.sheet.style.height = `${starts.length * ROW_HEIGHT}px`;
    starts.push(length);
    this.#rowStarts = starts;
    this.#redraw();
  }

  // The token at the top stays there while the rows change.
  #keepingPlace(change) {
    const first = this.#rowStarts[Math.floor(this.box.scrollTop / ROW_HEIGHT)] ?? 0;
    change();
    this.box.scrollTop = this.#rowOf(first) * ROW_HEIGHT;
  }

  #rowOf(index) {
    let low = 0;
    let high = this.#rowStarts.length - 2;
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if (this.#rowStarts[middle] <= index) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  #redraw() {
    this.#rows.clear();
    this.sheet.replaceChildren();
    this.#draw();
  }

  #draw() {
    const { scrollTop, clientHeight } = this.box;
    const first = Math.max(Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    const lastInSight = Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT);
    const last = Math.min(lastInSight + SPARE_ROWS, this.#rowStarts.length - 2);
    const held = this.#highlight.heldRows();
    for (const [at, row] of this.#rows) {
      if ((at < first || at > last) && !held.includes(row)) {
        row.remove();
        this.#rows.delete(at);
      }
    }
    // Going backwards, each new row can be put before the next one, so the rows stay in order.
    let next = this.#rows.get(Math.min(...[...this.#rows.keys()].filter((at) => at > last)));
    for (let at = last; at >= first; at--) {
      if (!this.#rows.has(at)) this.#rows.set(at, this.sheet.insertBefore(this.#row(at), next));
      next = this.#rows.get(at);
    }
  }

  #spanAt(x, y) {
    this.#draw();
    const at = Math.floor((y - this.sheet.getBoundingClientRect().top) / ROW_HEIGHT);
    const row = this.#rows.get(Math.max(Math.min(at, this.#rowStarts.length - 2), 0));
    const spans = [...(row?.children ?? [])];
    return spans.find((span) => x < span.getBoundingClientRect().right) ?? spans.at(-1);
  }

  #row(at) {
    const row = element("div", "", "row");
    row.style.top = `${at * ROW_HEIGHT}px`;
    for (let index = this.#rowStarts[at]; index < this.#rowStarts[at + 1]; index++) {
      const span = row.appendChild(element("span", this.#label(index), `token shade-${index % 4}`));
      Object.assign(span, {
        id: `${this.box.id}-${index}`,
        role: "option",
        ariaPosInSet: index + 1,
        ariaSetSize: this.tokens.length,
        ariaSelected: index === this.selected,
      });
      const marks = {
        control: this.tokens.isControl(index),
        found: index >= this.#found[0] && index <= this.#found[1],
        ...this.#marksOf(index),
      };
      span.classList.add(...Object.keys(marks).filter((name) => marks[name]));
    }
    return row;
  }

  #clamped(index) {
    return Math.max(Math.min(index, this.tokens.length - 1), 0);
  }

  #select(index) {
    const spanId = () => `${this.box.id}-${this.selected}`;
    document.getElementById(spanId())?.setAttribute("aria-selected", "false");
    this.selected = this.#clamped(index);
    document.getElementById(spanId())?.setAttribute("aria-selected", "true");
    this.box.setAttribute("aria-activedescendant", spanId());
    this.onSelect(this);
  }

  // The token at the same place in the row that is so many rows further down.
  #rowsAway(count) {
    const starts = this.#rowStarts;
    const from = this.#rowOf(this.selected);
    const to = Math.max(Math.min(from + count, starts.length - 2), 0);
    return Math.min(starts[to] + this.selected - starts[from], starts[to + 1] - 1);
  }

  #onKey(event) {
    if (!this.tokens.length || event.altKey) return;
    const page = Math.floor(this.box.clientHeight / ROW_HEIGHT);
    const target = {
      ArrowLeft: this.selected - 1,
      ArrowRight: this.selected + 1,
      ArrowUp: this.#rowsAway(-1),
      ArrowDown: this.#rowsAway(1),
      PageUp: this.#rowsAway(-page),
      PageDown: this.#rowsAway(page),
      Home: 0,
      End: Infinity,
    }[event.key];
    if (target !== undefined) {
      this.goTo(target, false);
    } else if (event.key === "Escape") {
      this.isPinned = false;
      this.onSelect(this);
    } else if (event.key === "a" && (event.ctrlKey || event.metaKey)) {
      getSelection().selectAllChildren(this.box);
    } else {
      return;
    }
    event.preventDefault();
  }

  #onClick({ target }) {
    if (target.role !== "option") return;
    this.isPinned = !(this.isPinned && indexOf(target) === this.selected);
    this.#select(indexOf(target));
  }

  #onPoint({ target }) {
    if (target.role === "option" && !this.isPinned) this.#select(indexOf(target));
  }

  #onResize() {
    if (this.sheet.clientWidth === this.#laidOutWidth) this.#draw();
    else this.#keepingPlace(() => this.#layOut());
  }
}

function indexOf(span) {
  return Number(span.ariaPosInSet) - 1;
}

// A function from a text to its width in pixels. ASCII needs no measuring in a monospaced font.
function measurer({ fontSize, fontFamily }) {
  const context = element("canvas").getContext("2d");
  context.font = `${fontSize} ${fontFamily}`;
  const charWidth = context.measureText("m").width;
  const isAscii = (text) => /^[ -~]*$/.test(text);
  return (text) => (isAscii(text) ? text.length * charWidth : context.measureText(text).width);
}
