// DOM construction. Strings become text nodes or attribute values, and are never parsed as HTML.

const SVG_TAGS = new Set(["svg", "path"]);

/** Hyperscript: h("button.primary", {onclick}, "Save"). Attributes are optional; null and false values are omitted. */
export function h(selector, ...args) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(args[0]?.constructor === Object ? args.shift() : {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "vars") setCssVariables(node, value);
    else if (isRenderable(value)) node.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(node, args);
}

export function setChildren(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(isRenderable));
  return node;
}

/** Sets CSS custom properties, which pass data to the style sheets. */
export function setCssVariables(node, variables) {
  for (const [name, value] of Object.entries(variables)) node.style.setProperty(`--${name}`, value);
}

const isRenderable = (value) => value !== null && value !== undefined && value !== false;
