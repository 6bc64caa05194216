// Highlighting in a box whose rows come and go. The browser's own drag loses its place there.

const SCROLL_EVERY_MS = 40;
// A click may move the mouse by so many pixels.
const SLIP = 3;

export class Highlight {
  // The token at which the last drag or click began.
  #anchor = null;

  // `spanAt(x, y)` gives the element of the token that is nearest to a point in the box.
  constructor(box, spanAt) {
    this.box = box;
    this.sheet = box.firstChild;
    this.spanAt = spanAt;
    box.addEventListener("mousedown", (event) => this.#begin(event));
  }

  // The first and the last highlighted element, or null. `isOpen` says of each end whether the
  // highlight goes on out of the box, and so through the rows that are not drawn.
  ends() {
    const range = selectedRange();
    if (!range || range.collapsed) return null;
    const spans = [...this.sheet.querySelectorAll(".token")].filter((span) => covers(range, span));
    if (!spans.length) return null;
    return [
      { span: spans[0], isOpen: !this.sheet.contains(range.startContainer) },
      { span: spans.at(-1), isOpen: !this.sheet.contains(range.endContainer) },
    ];
  }

  // The rows that must stay, since the highlight starts or ends in them.
  heldRows() {
    const range = selectedRange();
    const rows = [...this.sheet.children].filter((row) => range?.intersectsNode(row));
    return [rows[0], rows.at(-1)];
  }

  #begin(down) {
    const isOnScrollbar = down.target === this.box && down.offsetX >= this.box.clientWidth;
    const span = this.#nearest(down);
    if (down.button !== 0 || down.detail > 1 || isOnScrollbar || !span) return;
    down.preventDefault();
    this.box.focus({ preventScroll: true });
    if (down.shiftKey && this.#anchor?.isConnected) {
      this.#extendTo(down);
    } else {
      this.#anchor = span;
      getSelection().collapse(span, 0);
    }
    this.#follow(down);
  }

  // Until the button is let go, the highlight follows the mouse, and the box scrolls toward it.
  #follow(down) {
    let mouse = down;
    let hasMoved = false;
    const { scrollTop } = this.box;
    const update = (event = mouse) => {
      mouse = event;
      const distance = Math.hypot(mouse.clientX - down.clientX, mouse.clientY - down.clientY);
      hasMoved ||= distance > SLIP || this.box.scrollTop !== scrollTop;
      if (hasMoved) this.#extendTo(mouse);
    };
    const timer = setInterval(() => {
      this.box.scrollTop += mouse.clientY - this.#inside(mouse.clientY);
      update();
    }, SCROLL_EVERY_MS);
    const end = (event) => {
      clearInterval(timer);
      removeEventListener("mousemove", update);
      update(event);
    };
    addEventListener("mousemove", update);
    addEventListener("mouseup", end, { once: true });
  }

  #extendTo(mouse) {
    const span = this.#nearest(mouse);
    if (!span || !this.#anchor.isConnected) return;
    const isBack = this.#anchor.compareDocumentPosition(span) & Node.DOCUMENT_POSITION_PRECEDING;
    getSelection().setBaseAndExtent(this.#anchor, isBack ? 1 : 0, span, isBack ? 0 : 1);
  }

  #nearest({ clientX, clientY }) {
    return this.spanAt(clientX, this.#inside(clientY));
  }

  #inside(y) {
    const { top, bottom } = this.box.getBoundingClientRect();
    return Math.min(Math.max(y, top), bottom);
  }
}

function selectedRange() {
  const selection = getSelection();
  return selection.rangeCount ? selection.getRangeAt(0) : null;
}

// A range that only touches a token's edge does not cover it.
function covers(range, span) {
  const text = span.firstChild;
  const startsAtItsEnd = range.startContainer === text && range.startOffset === text.length;
  const endsAtItsStart = span.contains(range.endContainer) && range.endOffset === 0;
  return range.intersectsNode(span) && !startsAtItsEnd && !endsAtItsStart;
}
