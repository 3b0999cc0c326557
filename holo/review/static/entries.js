// The content of a list entry, which shows a repair pattern or a single cell.
import {
  createCaption,
  createElement,
  createTag,
  formatCount,
  formatNumber,
  formatPercent,
  getDisplayStatus,
  renderChange,
  renderValue,
} from "./dom.js";

// Format the suggestion's probability or, if there is no suggestion, the error probability.
// A pattern has the `lowest` and `highest` probability of its cells.
function formatConfidence({ after, lowest, highest, p_error, p_suggestion }) {
  if (!after) return p_error > 0 && `${formatPercent(p_error)} wrong`;
  const isRange = lowest !== undefined && formatPercent(lowest) !== formatPercent(highest);
  return `${isRange ? "≥ " : ""}${formatPercent(lowest ?? p_suggestion)} confidence`;
}

// An edited cell or pattern shows the user's value instead of the suggestion.
function renderItemChange(item, isEdited) {
  return isEdited ? renderChange(item.observed, [[item.value]]) : renderChange(item.before, item.after);
}

function renderItemStatus(item, statusTags, isEdited) {
  const confidence = !isEdited && createCaption(formatConfidence(item));
  return createElement("span.status", {}, statusTags, " ", confidence);
}

/** Render the children of a pattern's entry. `isExpanded` is true if its cells are listed below it. */
export function renderPatternSummary(pattern, isExpanded) {
  const { open: openCount = 0, ...decidedCounts } = pattern.statuses;
  const flaggedCount = openCount - pattern.repaired;
  const statusCounts = { repaired: pattern.repaired, flagged: flaggedCount, ...decidedCounts };
  const statusTags = Object.entries(statusCounts)
    .filter(([, count]) => count)
    .map(([status, count]) =>
      createTag(count === pattern.cells ? status : `${formatNumber(count)} ${status}`, status),
    );
  const isEdited =
    decidedCounts.edited + decidedCounts.mapped === pattern.cells && (pattern.cells === 1 || !pattern.after);
  const expandIcon = isExpanded ? "▾" : "▸";
  return [
    createElement("span.name", {}, pattern.column),
    createElement("span.size.small.faint", {}, `${expandIcon} ${formatCount(pattern.cells, "cell")}`),
    createElement(
      "span",
      {},
      renderItemChange(pattern, isEdited),
      pattern.values > 1 && createCaption(` and ${formatCount(pattern.values - 1, "other value")}`),
      renderItemStatus(pattern, statusTags, isEdited),
    ),
    createElement("span.reason.small.faint", {}, pattern.reason),
  ];
}

/** Render the children of a cell's entry. `label` identifies the cell by its row or its column. */
export function renderCellSummary(cell, label) {
  const isEdited = ["edited", "mapped"].includes(cell.status);
  return [
    createElement("span.name", {}, label),
    createElement(
      "span",
      {},
      renderItemChange(cell, isEdited),
      renderItemStatus(cell, createTag(getDisplayStatus(cell)), isEdited),
    ),
    createElement("span.reason.small.faint", {}, cell.reason),
  ];
}

/** Render a row's non-empty `values` with their `columnNames`, except that of `excludedColumn`. */
export function renderRowContext(columnNames, values, excludedColumn) {
  const renderField = (name, index) =>
    name !== excludedColumn &&
    values[index] &&
    createElement("span", {}, createElement("span.faint", {}, name), renderValue(values[index]));
  return createElement("span.context", {}, columnNames.map(renderField));
}
