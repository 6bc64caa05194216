// The two boxes of tokens, with what serves both: the line of detail, finding and copying.

import { $, plural } from "./dom.js";
import { Search } from "./search.js";
import { TokenList } from "./token_list.js";

export const list = new TokenList($("tokens"), showDetail);
export const otherList = new TokenList($("other-tokens"), showDetail);
const listsInSight = () => [list, otherList].filter((each) => !each.box.hidden);
const search = new Search(listsInSight);
let isOutOfDate = false;

// Whether the input has changed since these tokens were made of it.
export function setOutOfDate(value) {
  isOutOfDate = value;
}

// Makes room for one list of tokens or for two. It comes before they are shown.
export function prepare(count) {
  otherList.box.hidden = $("copy-other").hidden = count < 2;
  $("copy").textContent = count < 2 ? "Copy ids" : "Copy first ids";
}

// It comes after the lists have changed.
export function settle() {
  $("copy").disabled = !list.tokens.length;
  search.update();
  showDetail(list);
}

function showDetail({ tokens, selected, isPinned }) {
  if (!tokens.length) return $("detail").replaceChildren();
  const whose = otherList.box.hidden ? "" : `In ${tokens.name}: `;
  const pin = isPinned ? " · pinned" : "";
  $("detail").textContent = whose + tokens.describe(selected) + pin;
}

// `navigator.clipboard` is missing on a plain HTTP origin, where most of these servers run.
function copyIds(from) {
  const write = (event) => {
    setClipboard(event, from.idList());
    event.stopPropagation();
  };
  addEventListener("copy", write, true);
  const isCopied = document.execCommand("copy");
  removeEventListener("copy", write, true);
  if (isCopied) sayCopied(plural(from.tokens.length, "id"), from);
  else $("detail").textContent = "The browser did not allow copying.";
}

// The browser's own copy would have only the rows that are drawn.
function copyHighlighted(event) {
  const focused = document.activeElement;
  if (focused.matches("input, textarea")) return;
  const lists = listsInSight();
  const from = lists.find(({ box }) => box === focused) ?? lists.find((each) => each.highlighted());
  if (!from) return;
  const [start, end] = from.highlighted() ?? [0, from.tokens.length];
  setClipboard(event, from.showsIds ? from.idList(start, end) : from.tokens.text(start, end));
  sayCopied(plural(end - start, from.showsIds ? "id" : "token"), from);
}

function setClipboard(event, text) {
  event.clipboardData.setData("text/plain", text);
  event.preventDefault();
}

function sayCopied(what, from) {
  const age = isOutOfDate ? ", as shown. That is out of date" : "";
  $("detail").textContent = `Copied ${what} of ${from.tokens.name}${age}.`;
}

document.addEventListener("copy", copyHighlighted);
$("copy").addEventListener("click", () => copyIds(list));
$("copy-other").addEventListener("click", () => copyIds(otherList));
$("show-ids").addEventListener("change", ({ target }) => {
  list.showIds(target.checked);
  otherList.showIds(target.checked);
  search.update();
});
