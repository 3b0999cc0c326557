// DOM helpers and text formatting. Strings always become text nodes, so none is parsed as HTML.

const MAX_VALUE_LENGTH = 200;

/**
 * Create an element.
 * @param {string} selector A tag name with optional classes, such as "div.card.flush".
 * @param {object} properties DOM properties. `style` and `dataset` are merged into the element's own.
 *   `extraClasses` is a class name or an array of them, in which falsy items are ignored.
 * @param {...*} children Nodes, strings or nested arrays, as accepted by `flattenChildren`.
 */
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...classes] = selector.split(".");
  const element = document.createElement(tagName);
  const { extraClasses, style, dataset, ...domProperties } = properties;
  element.classList.add(...classes, ...[extraClasses].flat().filter(Boolean));
  element.append(...flattenChildren(children));
  Object.assign(element.style, style);
  Object.assign(element.dataset, dataset);
  return Object.assign(element, domProperties);
}

/** Flatten nested arrays and drop falsy items except 0, so that `condition && node` is a valid child. */
export const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** Limit `index` to the range from 0 to `length - 1`. Return 0 if `length` is 0. */
export const clampIndex = (index, length) => Math.max(0, Math.min(index, length - 1));

export const getById = (id) => document.getElementById(id);

export const formatNumber = (number) => number.toLocaleString("en-US");

/** Format `count` with its noun, such as "1 cell" or "1,200 cells". */
export const formatCount = (count, noun, plural = `${noun}s`) =>
  `${formatNumber(count)} ${count === 1 ? noun : plural}`;

/** Format `fraction` as a percentage, to one decimal, that is 0% or 100% only if it is exactly 0 or 1. */
export function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.001) return "<0.1%";
  return `${Number((100 * (fraction < 1 ? Math.min(fraction, 0.999) : 1)).toFixed(1))}%`;
}

export const createTag = (text, className = text) =>
  createElement("span.tag", { extraClasses: className }, text);
export const createCaption = (...children) => createElement("span.small.faint", {}, children);
export const createEmptyState = (message) => createElement("div.card.empty", {}, message);
export const createMetricTile = (metric, label) =>
  createElement("div.card", {}, createElement("b", {}, metric), createElement("span.faint", {}, label));

/**
 * Create a button.
 * @param {string} classSelector Its classes, such as ".primary.large", or "" for none.
 * @param {string} shortcutKey The key name to display after `label`, or "" for none. No key is bound.
 * @param {object} [properties] DOM properties. Unless `isRepeatable` is true, the second click of a double
 *   click is ignored, because it would act on whatever has replaced the clicked item.
 */
export function createButton(
  classSelector,
  label,
  shortcutKey,
  onClick,
  { isRepeatable, ...properties } = {},
) {
  const shortcut = shortcutKey && [" ", createElement("kbd", { ariaHidden: "true" }, shortcutKey)];
  const onclick = (event) => {
    event.stopPropagation();
    if (isRepeatable || event.detail < 2) onClick();
  };
  return createElement(`button${classSelector}`, { type: "button", onclick, ...properties }, label, shortcut);
}

const truncateText = (text) =>
  text.length > MAX_VALUE_LENGTH ? `${text.slice(0, MAX_VALUE_LENGTH)}…` : text;

const markOuterWhitespace = (text) =>
  text
    .split(/(^\s+|\s+$)/)
    .map((part, index) => [part, index % 2 === 1])
    .filter(([part]) => part);

/**
 * Render a cell value.
 * @param {string | Array} value A string, which is truncated, or `[text, isHighlighted]` segments.
 * @param {"before" | "after"} [className] Selects the highlight colour.
 */
export function renderValue(value, className) {
  const segments = typeof value === "string" ? markOuterWhitespace(truncateText(value)) : value;
  return createElement(
    "span.value",
    { extraClasses: className },
    segments.map(([text, isHighlighted]) => (isHighlighted ? createElement("mark", {}, text) : text)),
  );
}

/** Render "before → after", or only `before` if `after` is falsy. Both are values for `renderValue`. */
export function renderChange(before, after) {
  return createElement(
    "span.change",
    {},
    renderValue(before, "before"),
    after && [createElement("span.arrow", {}, "→"), renderValue(after, "after")],
  );
}

/** Return `cell.status`, with "open" resolved to "repaired" or "flagged". */
export function getDisplayStatus(cell) {
  return cell.status === "open" ? (cell.changed ? "repaired" : "flagged") : cell.status;
}

/** Render the keyboard legend from `[keys, description]` pairs. */
export function renderShortcuts(shortcuts) {
  const renderShortcut = ([keys, description]) =>
    createElement("span", {}, createElement("kbd", {}, keys), ` ${description}`);
  return createElement("p.shortcuts.small.faint", {}, shortcuts.map(renderShortcut));
}

/**
 * Create a textarea that contains `text` and has a `readText()` method.
 * A textarea normalizes line endings, so `readText()` returns `text` itself if the value is unedited.
 */
export function createTextarea(text, properties) {
  const defaults = { rows: 1, spellcheck: false, value: text };
  const textarea = createElement("textarea.value", { ...defaults, ...properties });
  const initialValue = textarea.value;
  const readText = () => (textarea.value === initialValue ? text : textarea.value);
  return Object.assign(textarea, { readText });
}

export const isSubmitKey = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing;
