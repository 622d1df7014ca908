// A tree is a string or { tag, children, attributes }. Tags and attribute names are always
// literals of this folder, so an answer's text can only end up in text nodes and checked values.

export function node(tag, children = [], attributes = {}) {
  return { tag, children, attributes };
}

export function pushText(nodes, text) {
  if (typeof nodes.at(-1) === "string") nodes[nodes.length - 1] += text;
  else if (text) nodes.push(text);
}

/**
 * Makes the children of `parent` from `first` on, which show `before`, show `after`. What did not
 * change is not touched, which is what keeps a selection, the focus and a scrolled code block.
 */
export function patch(parent, first, before, after) {
  let current = first;
  after.forEach((tree, index) => {
    if (!current) return parent.append(build(tree));
    const next = current.nextSibling;
    const old = before[index];
    if (typeof old === "string" && typeof tree === "string") patchText(current, old, tree);
    else if (alike(old, tree)) patch(current, current.firstChild, old.children, tree.children);
    else current.replaceWith(build(tree));
    current = next;
  });
  while (current) {
    const next = current.nextSibling;
    current.remove();
    current = next;
  }
}

function alike(one, other) {
  return (
    one.tag === other.tag && JSON.stringify(one.attributes) === JSON.stringify(other.attributes)
  );
}

function patchText(target, before, after) {
  if (before === after) return;
  let same = 0;
  while (same < before.length && before[same] === after[same]) same++;
  target.replaceData(same, before.length - same, after.slice(same));
}

function build(tree) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const element = document.createElement(tree.tag);
  for (const [name, value] of Object.entries(tree.attributes)) element.setAttribute(name, value);
  for (const child of tree.children) element.append(build(child));
  return element;
}
