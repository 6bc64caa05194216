// The form on the left: what it holds, and keeping that across a reload.

import { $ } from "./dom.js";

const STORAGE_KEY = `tokenlane ${location.pathname}`;
const form = $("input");
const fields = form.elements;

export const kind = () => fields.kind.value;

export function showFields() {
  for (const part of form.querySelectorAll("[data-kinds]")) {
    part.hidden = !part.dataset.kinds.split(" ").includes(kind());
  }
}

export function pasted(name) {
  return { body: fields[name].value, protocol: fields.protocol.value || null };
}

// A text area turns every line ending into LF, so a checkbox beside it remembers CRLF.
export function text(name) {
  const { value } = fields[name];
  return fields[`${name}-crlf`].checked ? value.replaceAll("\n", "\r\n") : value;
}

function noteLineEndings(name, inserted) {
  const endings = new Set(inserted.match(/\r\n?|\n/g));
  if (!endings.size) return;
  const isCrlf = endings.has("\r\n");
  fields[`${name}-crlf`].checked = isCrlf;
  $("input-note").textContent =
    endings.size > 1 || endings.has("\r")
      ? `The pasted line endings were all changed to ${isCrlf ? "CRLF" : "LF"}. To keep them, ` +
        'write the text as the "prompt" of a request under Chat.'
      : "";
}

for (const name of ["text", "output"]) {
  fields[name].addEventListener("paste", (event) => {
    noteLineEndings(name, event.clipboardData.getData("text"));
  });
  fields[name].addEventListener("drop", (event) => {
    noteLineEndings(name, event.dataTransfer.getData("text"));
  });
}

// Takes a bare list, or one inside other text, as in `tensor([[1, 2]], device='cuda:0')`.
export function ids() {
  const { value } = fields.ids;
  const lists = [...value.matchAll(/\[([^[\]]*)\]/g)];
  if (lists.length > 1) throw new Error(`There are ${lists.length} lists here. Paste one.`);
  const words = (lists[0]?.[1] ?? value).split(/[\s,]+/).filter(Boolean);
  const wrong = words.findIndex((word) => !/^\d{1,10}$/.test(word));
  if (wrong >= 0) {
    throw new Error(`Item ${wrong + 1} is "${words[wrong].slice(0, 40)}", which is no token id.`);
  }
  return words.map(Number);
}

export function showIds(list) {
  fields.ids.value = `[${list.join(", ")}]`;
  fields.kind.value = "ids";
  form.dispatchEvent(new Event("input"));
}

// The input stays in this tab alone. The API key has no name in the form, so it is never kept.
export function save() {
  try {
    sessionStorage.removeItem(STORAGE_KEY);
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(Object.fromEntries(new FormData(form))));
  } catch {
    $("input-note").textContent = "The browser cannot keep this input, so a reload will lose it.";
  }
}

export function restore() {
  let saved = {};
  try {
    saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
  } catch {
    // The browser allows no storage, which `save` reports.
  }
  for (const [name, value] of Object.entries(saved)) {
    const field = fields[name];
    if (field?.type === "checkbox") field.checked = true;
    else if (field) field.value = value;
  }
}
