// The box that finds tokens.

import { $, number } from "./dom.js";

export class Search {
  #matches = [];
  #at = -1;

  // `lists()` gives the token lists that are in sight.
  constructor(lists) {
    this.lists = lists;
    $("search").addEventListener("input", () => {
      this.update();
      this.#step(1);
    });
    $("search").addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.#step(event.shiftKey ? -1 : 1);
    });
    $("next").addEventListener("click", () => this.#step(1));
    $("previous").addEventListener("click", () => this.#step(-1));
  }

  // Finds the matches again, and goes to none of them.
  update() {
    const query = $("search").value;
    this.#matches = this.lists().flatMap((list) => {
      const found = list.tokens.find(query, list.showsIds);
      return found.map(([first, last]) => ({ list, first, last }));
    });
    this.#at = -1;
    this.#unmark();
    $("matches").textContent = query && `${number(this.#matches.length)} found`;
  }

  #step(direction) {
    const count = this.#matches.length;
    if (!count) return;
    this.#at = this.#at < 0 && direction < 0 ? count - 1 : (this.#at + direction + count) % count;
    const { list, first, last } = this.#matches[this.#at];
    this.#unmark();
    list.markFound(first, last);
    list.goTo(first);
    $("matches").textContent = `${number(this.#at + 1)} of ${number(count)}`;
  }

  #unmark() {
    for (const list of this.lists()) list.markFound(-1, -1);
  }
}
