// Describes elements, and brings the document in line with a description.
//
// Elements are changed in place and never rebuilt, so a live update keeps focus, selection and scroll.
// A string always becomes a text node: nothing here parses markup.

/**
 * `key` tells siblings apart, `style` holds CSS properties, and `onclick` and the like are handlers.
 * The rest are attributes, left out when false or absent.
 * @typedef {Record<string, unknown> & {key?: string | number, style?: Record<string, string | number>}} Props
 * @typedef {{tag: string, props: Props, children: (View | string)[]}} View
 * @typedef {View | string | false | null | undefined} Child
 */

const SVG = "http://www.w3.org/2000/svg";

/** @type {WeakMap<Node, {key: string, props: Props}>} */
const drawn = new WeakMap();

/**
 * @param {string} selector A tag and its classes, as in `p.muted.small`.
 * @param {Props} props
 * @param {(Child | Child[])[]} children
 * @returns {View}
 */
export function h(selector, props = {}, ...children) {
  const [tag = "div", ...classes] = selector.split(".");
  // An absent child stays as an empty text, so that its siblings keep their places.
  const flat = children.flat().map((child) => child || "");
  return { tag, props: { ...props, class: classes.join(" ") || undefined }, children: flat };
}

/**
 * @param {Element} parent
 * @param {(View | string)[]} views
 */
export function draw(parent, views) {
  const spare = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.key, node]));
  const nodes = views.map((view, index) => {
    const key = typeof view === "string" ? `#${index}` : `${view.tag} ${view.props.key ?? `#${index}`}`;
    const node = spare.get(key) ?? create(parent, view);
    spare.delete(key);
    if (typeof view !== "string") update(/** @type {HTMLElement} */ (node), view);
    else if (node.nodeValue !== view) node.nodeValue = view;
    drawn.set(node, { key, props: typeof view === "string" ? {} : view.props });
    return node;
  });

  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    // Moving an element would blur it, so the others move around the one that has the focus.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {Element} parent
 * @param {View | string} view
 * @returns {ChildNode}
 */
function create(parent, view) {
  if (typeof view === "string") return document.createTextNode(view);
  const isSvg = view.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, view.tag) : document.createElement(view.tag);
}

/**
 * @param {HTMLElement} element
 * @param {View} view
 */
function update(element, { props, children }) {
  draw(element, children);
  const before = drawn.get(element)?.props ?? {};
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (value === before[name] || name === "key") continue;
    if (name === "style") {
      for (const property of Object.keys({ ...before.style, ...props.style })) {
        element.style.setProperty(property, String(props.style?.[property] ?? ""));
      }
    } else if (name.startsWith("on") || name === "value" || name === "checked") {
      Object.assign(element, { [name]: value ?? null });
    } else if (value === undefined || value === null || value === false) {
      element.removeAttribute(name);
    } else {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
}

/** @param {string} id */
export function focus(id) {
  document.getElementById(id)?.focus();
}

/**
 * A handler that gives `change` the value of the field.
 * @param {(value: string) => void} change
 */
export function withValue(change) {
  return (/** @type {Event} */ event) => change(/** @type {HTMLInputElement} */ (event.target).value);
}

/**
 * A handler for a form, which is never sent anywhere.
 * @param {() => unknown} act
 */
export function submitted(act) {
  return (/** @type {Event} */ event) => {
    event.preventDefault();
    act();
  };
}
