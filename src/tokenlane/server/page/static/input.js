// The form on the left: what it holds, and keeping that across a reload.

import { $ } from "./dom.js";
import { LineEndings } from "./line_endings.js";

const STORAGE_KEY = `tokenlane ${location.pathname}`;
const form = $("input");
const fields = form.elements;
const lineEndings = {
  text: new LineEndings(fields.text, fields["text-crlf"]),
  output: new LineEndings(fields.output, fields["output-crlf"]),
};

export const kind = () => fields.kind.value;

export const text = (name) => lineEndings[name].text;

export const isTraining = () => fields.training.checked;

export function showFields() {
  for (const part of form.querySelectorAll("[data-kinds]")) {
    part.hidden = !part.dataset.kinds.split(" ").includes(kind());
  }
}

export function pasted(name) {
  return { body: fields[name].value, protocol: fields.protocol.value || null };
}

// An id has no slash, so it can also be taken from the address that a client was given.
export function episodeId() {
  const typed = fields.episode.value.trim();
  return typed.match(/\/episodes\/([^/]+)/)?.[1] ?? typed;
}

export function showIds(list) {
  fields.ids.value = `[${list.join(", ")}]`;
  $("as-ids").click();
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
