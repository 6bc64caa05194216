// A panel that shows a reply as reasoning, content and calls.

import { element } from "./dom.js";

export class Reply {
  // The element that holds each part's text, by the part's name.
  #parts = new Map();

  constructor(panel) {
    this.panel = panel;
    this.box = panel.querySelector(".reply-parts");
    this.state = panel.querySelector("[role=status]");
  }

  hide() {
    this.panel.hidden = true;
  }

  begin() {
    this.#parts.clear();
    this.box.replaceChildren();
    this.panel.hidden = false;
  }

  showWhole({ message, finish_reason: reason }) {
    this.begin();
    const calls = message.tool_calls.map((call, index) => ({ ...call, index }));
    this.#append({ ...message, tool_calls: calls });
    this.flagBrokenCalls();
    this.showState(`Finish reason: ${reason}.`);
  }

  // The newest text stays in sight, unless the user has scrolled away from it.
  add(delta) {
    const { box } = this;
    const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    this.#append(delta);
    if (isAtEnd) box.scrollTop = box.scrollHeight;
  }

  showState(text, isBad = false) {
    this.state.textContent = text;
    this.state.className = isBad ? "bad" : "soft";
  }

  flagBrokenCalls() {
    for (const [name, text] of this.#parts) {
      try {
        if (name.startsWith("call")) JSON.parse(text.textContent);
      } catch {
        text.after(element("p", "These arguments are not valid JSON.", "bad"));
      }
    }
  }

  #append({ reasoning, content, tool_calls: calls }) {
    if (reasoning) this.#part("reasoning", "Reasoning").append(reasoning);
    if (content) this.#part("content", "Content").append(content);
    for (const { index, function: called } of calls ?? []) {
      this.#part(`call ${index}`, `Call to ${called.name}`).append(called.arguments ?? "");
    }
  }

  #part(name, title) {
    if (!this.#parts.has(name)) {
      this.#parts.set(name, element("pre"));
      this.box.append(element("h2", title), this.#parts.get(name));
    }
    return this.#parts.get(name);
  }
}
