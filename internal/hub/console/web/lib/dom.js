// Describes a page as plain objects and brings the document into line with them. It changes only what differs,
// so focus, selection, scrolling and half-typed text outlive a refresh. It is the only way by which text reaches
// the page: as text nodes, with control characters made visible.

import { visible } from "./text.js";

const SVG = "http://www.w3.org/2000/svg";

class Shape {
  /** @param {string} selector @param {Record<string, any>} props @param {Child[]} children */
  constructor(selector, props, children) {
    this.selector = selector;
    this.props = props;
    this.children = children;
  }
}

/** @typedef {Shape|string|number|boolean|null|undefined|Child[]} Child */

/**
 * Describes an element. Props are attributes, but for `key`, which tells siblings apart, `value`, `checked` and `on…`.
 * @param {string} selector a tag with its classes, as in "div.card"
 * @param {...(Child|Record<string, any>)} rest props, which may be left out, and children
 */
export function h(selector, ...rest) {
  const props = rest[0]?.constructor === Object ? rest.shift() : {};
  return new Shape(selector, props, rest);
}

/** What each node was last drawn from. @type {WeakMap<Node, {key: string, props?: Record<string, any>}>} */
const drawn = new WeakMap();

/** Keys children by their place, empty places included, so that one which comes and goes shifts no other. */
function flatten(children, prefix = "", into = new Map()) {
  children.forEach((child, i) => {
    if (Array.isArray(child)) flatten(child, `${prefix}${i}.`, into);
    else if (child instanceof Shape) {
      const key = `${prefix}${child.props.key == null ? i : "=" + child.props.key} ${child.selector}`;
      into.set(into.has(key) ? `${key} ${i}` : key, child);
    } else if (child != null && typeof child != "boolean" && child !== "") into.set(prefix + i, visible(String(child)));
  });
  return into;
}

/** @param {Element} parent @param {Child} children */
export function render(parent, children) {
  const focused = document.activeElement;
  const region = parent.contains(focused) && focused.closest("[data-keeps-focus]");
  const selection = getSelection();
  patch(parent, [children], selection.isCollapsed ? null : selection.getRangeAt(0));
  // Focus never passes to a neighbour, where the next key would act on something else.
  if (region && !focused.isConnected) (region.isConnected ? region : document.querySelector("main")).focus({ preventScroll: true });
}

/** @param {Element} parent @param {Child[]} children @param {Range?} selected */
function patch(parent, children, selected) {
  const wanted = flatten(children);
  const old = new Map();
  for (const node of [...parent.childNodes]) {
    const key = drawn.get(node)?.key;
    if (wanted.has(key)) old.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = old.get(key) ?? create(parent, child);
    // Moving a node would take focus and selection from it, so the others move around it.
    const stays = node == next || (next && old.has(key) && inUse(node, selected) && next.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING);
    if (stays) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (child instanceof Shape) {
      patch(node, child.children, selected);
      assign(node, child, drawn.get(node)?.props ?? {});
    } else if (node.textContent != child && !selected?.intersectsNode(node)) node.textContent = child;
    drawn.set(node, { key, props: child.props });
  }
}

const inUse = (node, selected) => node.contains(document.activeElement) || selected?.intersectsNode(node);

/** @param {Element} parent @param {Shape|string} child */
function create(parent, child) {
  if (!(child instanceof Shape)) return document.createTextNode(child);
  const [tag, ...classes] = child.selector.split(".");
  const element = tag == "svg" || parent.namespaceURI == SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  return element;
}

/** Sets the props that differ from the last drawing, and so leaves alone what the user has changed since. */
function assign(element, { selector, props }, before) {
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (value === before[name] || name == "key") continue;
    if (name.startsWith("on")) element[name] = value ?? null;
    else if (name == "value" || name == "checked") {
      if (element[name] !== value || element.tagName == "OPTION") element[name] = value ?? "";
    } else if (name == "class") element.setAttribute(name, [...selector.split(".").slice(1), value || ""].join(" ").trim());
    else if (value == null || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
    else if (name == "href" && !value.startsWith("#")) throw new Error("a link leaves the console");
    else element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : visible(String(value)));
  }
}
