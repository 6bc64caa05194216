// Token ids as people paste them. Every number is read, or else the text is refused.

// These say nothing of the ids: `device='cuda:0'`, `shape=(1, 2)`, `tensor(` and `np.int64(`.
const OPTION = /\b(?:device|dtype|shape|requires_grad)\s*=\s*(?:\([^()]*\)|'[^']*'|[\w.]+)/g;
const WRAPPER = /\b(?:[a-z]+\.)?(?:[a-z]{0,4}tensor|array|list|u?int\d*)\(/gi;
// Such as `"input_ids":`, `ids =` and `Token ids:`.
const LABEL = /(?<![\w.-])([a-z_][\w.]{0,40}(?: [a-z_]\w{0,40}){0,3})["']? ?[:=]/gi;
const SEPARATORS = /[\s,;，、[\](){}"'`]+/;
const INNERMOST_LIST = /\[[^[\]]*\]/g;

// Gives the ids, and how many lists they were written in.
export function readIds(text) {
  const bare = text.replace(OPTION, " ").replace(WRAPPER, "(");
  const labels = new Set(Array.from(bare.matchAll(LABEL), (match) => match[1]));
  if (labels.size > 1) {
    const names = [...labels].slice(0, 4).join(", ");
    throw new Error(`There are ${labels.size} fields here, such as ${names}. Paste only the ids.`);
  }
  checkCommas(bare);
  const words = bare.replace(LABEL, " ").split(SEPARATORS).filter(Boolean);
  const wrong = words.findIndex((word) => !/^(0|[1-9]\d{0,9})$/.test(word));
  if (wrong >= 0) {
    throw new Error(`Item ${wrong + 1} is "${words[wrong].slice(0, 40)}", which is no token id.`);
  }
  return { ids: words.map(Number), listCount: bare.match(INNERMOST_LIST)?.length ?? 0 };
}

// Where spaces stand between ids, the comma of `9,707 1,879` may be a part of one.
function checkCommas(text) {
  const grouped = text.match(/(?<![\d,])\d{1,3},\d{3}(?!,?\d)/);
  if (grouped && /\d,? +\d/.test(text)) {
    throw new Error(`"${grouped[0]}" may be one id or two. Remove its comma, or add a space.`);
  }
}
