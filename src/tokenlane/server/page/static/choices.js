// A list of rows, of which one can be chosen. As radio buttons, they are one stop for the Tab key.

import { element } from "./dom.js";

// A row has a `title`, an `about` and a `figure`. It may have a `share` to fill, and `isDisabled`.
export function showChoices(box, rows, chosen, onChoose) {
  const hadFocus = box.contains(document.activeElement);
  const labels = document.createDocumentFragment();
  for (const [at, row] of rows.entries()) {
    const radio = Object.assign(element("input"), {
      type: "radio",
      name: box.id,
      checked: at === chosen,
      disabled: Boolean(row.isDisabled),
    });
    // An arrow key clicks too.
    radio.addEventListener("click", () => onChoose(at));
    const label = labels.appendChild(element("label"));
    label.append(radio, element("span", row.title), element("span", row.about, "soft"));
    label.append(element("span", row.figure));
    label.style.setProperty("--share", row.share ?? "0%");
  }
  box.replaceChildren(labels);
  if (hadFocus) box.querySelector(":checked")?.focus();
}
