// Small helpers. Text only ever enters the page as text, never as markup.

export const $ = (id) => document.getElementById(id);

export const number = (value) => value.toLocaleString("en");

export function plural(count, one, many = `${one}s`) {
  return `${number(count)} ${count === 1 ? one : many}`;
}

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}
