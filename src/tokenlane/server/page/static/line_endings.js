// A text area turns every line ending into LF, so a checkbox beside it remembers CRLF.

import { $ } from "./dom.js";

export class LineEndings {
  // The text and the checkbox before the last change of endings, which Undo can bring back.
  #earlier = null;
  // The text of a paste or a drop that is under way, with its own line endings.
  #arriving = "";
  // The text before the edit that is under way.
  #before = "";

  constructor(area, checkbox) {
    this.area = area;
    this.checkbox = checkbox;
    area.addEventListener("paste", (event) => {
      this.#arriving = event.clipboardData.getData("text");
    });
    area.addEventListener("drop", (event) => {
      this.#arriving = event.dataTransfer.getData("text");
    });
    area.addEventListener("beforeinput", (event) => this.#beforeEdit(event));
    area.addEventListener("input", (event) => this.#afterEdit(event));
  }

  get text() {
    const { value } = this.area;
    return this.checkbox.checked ? value.replaceAll("\n", "\r\n") : value;
  }

  #beforeEdit({ inputType }) {
    if (inputType.startsWith("history")) return;
    const { value, selectionStart, selectionEnd } = this.area;
    const kept = value.slice(0, selectionStart) + value.slice(selectionEnd);
    const endings = new Set(this.#arriving.match(/\r\n?|\n/g));
    this.#arriving = "";
    if (endings.size) {
      if (kept.includes("\n")) endings.add(this.checkbox.checked ? "\r\n" : "\n");
      this.#change(value, endings);
    } else if (value.includes("\n") && !kept.includes("\n")) {
      this.#change(value, endings);
    }
    this.#before = value;
  }

  #afterEdit({ inputType }) {
    const { value } = this.area;
    if (inputType?.startsWith("history") && value === this.#earlier?.value) {
      this.#change(this.#before, new Set([this.#earlier.isCrlf ? "\r\n" : "\n"]));
    } else if (this.checkbox.checked && this.#before.includes("\n") && !value.includes("\n")) {
      this.#change(this.#before, new Set());
    }
    this.#before = value;
  }

  #change(oldValue, endings) {
    const isCrlf = endings.has("\r\n");
    if (isCrlf !== this.checkbox.checked) this.#earlier = { value: oldValue, isCrlf: !isCrlf };
    this.checkbox.checked = isCrlf;
    $("input-note").textContent =
      endings.size > 1 || endings.has("\r")
        ? `The line endings were all changed to ${isCrlf ? "CRLF" : "LF"}. To keep them, write ` +
          'the text as the "prompt" of a request under Chat.'
        : "";
  }
}
