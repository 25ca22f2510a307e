// Makes and updates elements. A string only ever becomes a text node, so it cannot become markup.

export const byId = (id) => document.getElementById(id);

/** Return a new element. Its children are elements or strings. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Set an element's text. Text that has not changed is left alone, so that it stays selected. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Give a parent these children, unless it has the like of them already. */
export function setChildren(parent, children) {
  const old = parent.children;
  const isSame = old.length === children.length && children.every((child, i) => child.isEqualNode(old[i]));
  if (!isSame) parent.replaceChildren(...children);
}

/** Give a parent exactly these elements as its children, and return whether that changed anything. */
export function placeChildren(parent, children) {
  const old = parent.children;
  if (old.length === children.length && children.every((child, i) => child === old[i])) return false;
  parent.replaceChildren(...children);
  return true;
}

/** Return the pieces of a sentence, with what it has between backticks as code. */
export const withCode = (sentence) =>
  sentence.split("`").map((piece, i) => (i % 2 ? element("code", "", piece) : piece));

/** Return the address that searches the requests for a text. */
export const searchAddress = (query) => `#${new URLSearchParams({ q: query })}`;

export function searchLink(query, text = query) {
  const link = element("a", "", text);
  link.href = searchAddress(query);
  return link;
}
