// Views are functions that describe elements. `render` changes only what differs, so focus and scrolling survive it.
// Text from users or from the server only ever becomes text nodes and attributes.

const SVG = "http://www.w3.org/2000/svg";
const LIVE = ["value", "checked"]; // the user changes these too

// h("a.button.plain", { href }, "text"). The properties are optional. Lists are spread, and null and false left out.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const hasProperties = rest[0]?.constructor === Object && !rest[0].tag;
  const properties = hasProperties ? { ...rest.shift() } : {};
  properties.class = [...classes, properties.class].filter(Boolean).join(" ") || null;
  return { tag, properties, children: rest };
}

// Each child is known by its `key`, or else by its place, which a missing sibling does not change.
function* identified(children, path = "") {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* identified(child, `${path}${index}.`);
    else if (child || child === 0) yield [`${path}${child.properties?.key ?? index}:${child.tag}`, child];
  }
}

export function render(parent, ...children) {
  const wanted = new Map(identified(children));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    if (wanted.has(node.identity)) kept.set(node.identity, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [identity, child] of wanted) {
    const node = kept.get(identity) ?? Object.assign(create(child, parent), { identity });
    if (child.tag) update(node, child);
    else if (node.data !== String(child)) node.data = child;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create({ tag }, parent) {
  if (!tag) return document.createTextNode("");
  return tag === "svg" || parent.namespaceURI === SVG
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag);
}

function update(node, { properties, children }) {
  const before = node.described ?? {};
  node.described = properties;
  for (const name of Object.keys({ ...before, ...properties })) {
    const value = properties[name];
    if (value === before[name] || name === "key" || LIVE.includes(name)) continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (value === false || value == null) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  render(node, ...children);
  for (const name of LIVE) if (name in properties && node[name] !== properties[name]) node[name] = properties[name];
}
