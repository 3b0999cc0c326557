// Controls whose events enqueue tasks. Rendering replaces every element, so a text box keeps its unsaved
// text in `drafts`, under an id that names the edited item.
import { enqueueInput } from "./dialogs.js";
import { createButton, createCaption, createElement, formatCount, formatNumber, isSubmitKey } from "./dom.js";
import { enqueueUpdate } from "./session.js";

const SEARCH_DEBOUNCE_MS = 150;
const drafts = new Map();
let searchTimer = null;

/** Create a button that enqueues `task`. The other parameters are those of `createButton`. */
export const createTaskButton = (classSelector, label, shortcutKey, task, properties) =>
  createButton(classSelector, label, shortcutKey, () => enqueueInput(task), properties);

/** Restore the draft of the input or textarea `field`, record its later input, and return it. */
export function bindDraft(field) {
  field.value = drafts.get(field.id) ?? field.value;
  field.addEventListener("input", () => drafts.set(field.id, field.value));
  return field;
}

/** Forget the draft of `field` once `savedText` is saved, unless more has been typed meanwhile. */
export function discardDraft(field, savedText) {
  if (drafts.get(field.id) === savedText) drafts.delete(field.id);
}

/**
 * Create a one-line text box with a `submit()` method, which Enter calls.
 * @param {Function} onSubmit A task that receives the text. If it throws, the text stays in the box.
 */
export function createCommandInput(properties, onSubmit) {
  const input = bindDraft(createElement("input", { type: "text", autocomplete: "off", ...properties }));
  input.submit = () => {
    const text = input.value;
    enqueueUpdate(async () => {
      if (!drafts.has(input.id)) return; // empty, or submitted by an earlier key press
      await onSubmit(text);
      discardDraft(input, text);
    });
  };
  input.onkeydown = (event) => {
    if (isSubmitKey(event)) input.submit();
  };
  return input;
}

/** Parse a row number that the user typed, which may have thousands separators. */
export function parseRowNumber(text) {
  const digits = text.replaceAll(/[\s,]/g, "");
  if (!/^\d{1,15}$/.test(digits)) throw new Error(`"${text}" is not a row number. Rows are indexed from 0.`);
  return Number(digits);
}

/** Create the "Go to row" box. `goToRow` is a task that receives the row index. */
export function createRowInput(goToRow) {
  const properties = {
    id: "go-to-row",
    placeholder: "Go to row",
    ariaLabel: "Go to row",
    inputMode: "numeric",
  };
  return createCommandInput(properties, async (text) => {
    await goToRow(parseRowNumber(text));
    document.activeElement.blur();
  });
}

/**
 * Create the search input, which contains `query`. Enter leaves it.
 * @param {Function} onQueryChange Receives the query on each input event. Rendering is debounced.
 */
export function createSearchInput(query, onQueryChange) {
  const renderResults = () => {
    clearTimeout(searchTimer);
    searchTimer = null;
    enqueueUpdate();
  };
  const oninput = ({ target, isComposing }) => {
    onQueryChange(target.value);
    clearTimeout(searchTimer);
    // Replacing the input would abort a composition.
    if (!isComposing) searchTimer = setTimeout(renderResults, SEARCH_DEBOUNCE_MS);
  };
  const onkeydown = (event) => {
    if (!isSubmitKey(event) && event.key !== "Escape") return;
    event.preventDefault();
    event.target.blur();
    if (searchTimer) renderResults(); // before any shortcut that follows
  };
  const properties = {
    type: "search",
    id: "search",
    placeholder: "Search",
    ariaLabel: "Search",
    value: query,
  };
  const input = createElement("input", { ...properties, oninput, onkeydown });
  input.addEventListener("compositionend", oninput);
  return input;
}

/**
 * Create a drop-down list.
 * @param {Array} options `[value, text]` pairs. A value can have any type, including null.
 * @param {Function} onSelect A task that receives the value of the selected option.
 */
export function createSelect(id, label, options, selectedValue, onSelect) {
  const onchange = ({ target }) => {
    target.blur(); // shortcuts are disabled while a select has the focus
    enqueueUpdate(() => onSelect(options[target.selectedIndex][0]));
  };
  const optionElements = options.map(([value, text]) =>
    createElement("option", { selected: value === selectedValue }, text),
  );
  return createElement("select", { id, ariaLabel: label, onchange }, optionElements);
}

/**
 * Create the Previous and Next buttons, or return null if all items fit on one page.
 * @param {object} page Its first item's `offset`, the page `size` and the total item `count`.
 * @param {string} noun The singular name of an item.
 * @param {Function} onNavigate A task that receives the offset of the requested page.
 */
export function createPagination({ offset, size, count }, noun, onNavigate) {
  if (count <= size) return null;
  const end = Math.min(offset + size, count);
  const createPageButton = (label, pageOffset) =>
    createTaskButton("", label, "", () => onNavigate(pageOffset), {
      disabled: pageOffset < 0 || pageOffset >= count,
      isRepeatable: true,
    });
  return createElement(
    "div.tools",
    {},
    createPageButton("Previous", offset - size),
    createPageButton("Next", offset + size),
    createCaption(`${formatNumber(offset + 1)} to ${formatNumber(end)} of ${formatCount(count, noun)}`),
  );
}
