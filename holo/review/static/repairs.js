// Repairs view: suspect cells grouped by pattern, to accept, reject or edit.
import { createPagination, createSearchInput, createSelect, createTaskButton } from "./controls.js";
import { ListCursor } from "./cursors.js";
import { showDialog } from "./dialogs.js";
import {
  createElement,
  createEmptyState,
  formatCount,
  formatNumber,
  formatPercent,
  renderShortcuts,
} from "./dom.js";
import { promptForUpdateRule, promptForValue } from "./editing.js";
import { renderCellSummary, renderPatternSummary, renderRowContext } from "./entries.js";
import { callApi, enqueueUpdate, SKIP_RENDER, submitChange } from "./session.js";

const STATUS_OPTIONS = [
  ["open", "To review"],
  ["repaired", "Repaired, to review"],
  ["flagged", "Flagged, to review"],
  ["decided", "Decided"],
  ["all", "All"],
];
const ORDER_OPTIONS = [
  ["size", "Largest first"],
  ["confidence", "Lowest confidence first"],
];
const DECISIONS = {
  accept: { label: "Accept", messagePrefix: "Accepted", tooltip: "The suggestion is right" },
  reject: { label: "Reject", messagePrefix: "Kept the original of", tooltip: "The original is right" },
  edit: { label: "Edit", messagePrefix: "Edited", tooltip: "Type the right value" },
  neither: {
    label: "Neither",
    messagePrefix: "Marked as wrong",
    tooltip: "Both are wrong, and the right value is unknown",
  },
  reopen: { label: "Reopen", messagePrefix: "Reopened", tooltip: "Take the decision back" },
};
const SHORTCUTS = [
  ["J K", "move"],
  ["Enter", "show rows"],
  ["A", "accept"],
  ["R", "reject"],
  ["E", "edit"],
  ["N", "neither is right"],
  ["O", "reopen"],
  ["/", "search"],
];
const filter = { show: "open", column: null, kind: null, search: "" }; // sent to the API as `selection`
const viewState = { order: "size", expandedKey: null, cellOffset: 0 };
const cursor = new ListCursor(); // over the displayed patterns and cells

// `changes` holds either a new `order` or new values for `filter`.
function updateFilter(changes) {
  Object.assign("order" in changes ? viewState : filter, changes);
  viewState.expandedKey = null;
  cursor.goToPage(0);
}

// The server refuses the decision if `selection` no longer has `cellCount` cells.
function saveDecision({ key, selection, cellCount, item }, decision, value = "") {
  const formatMessage = ({ cells }) =>
    `${DECISIONS[decision].messagePrefix} ${formatCount(cells, "cell")}${item ? ` of ${item.column}` : ""}`;
  const parameters = { selection, verdict: decision, count: cellCount, value };
  return submitChange("decide_cells", parameters, formatMessage, () => cursor.requestKey(key));
}

async function decideEntry(entry, decision) {
  if (!entry?.enabledDecisions.includes(decision)) return SKIP_RENDER;
  if (decision !== "edit") return saveDecision(entry, decision);
  const { cellCount, item } = entry;
  const title = `${item.column}, ${cellCount > 1 ? formatCount(cellCount, "cell") : `row ${item.row}`}`;
  const initialValue = item.status === "open" && item.after ? item.suggestion : item.value;
  if (
    await promptForValue(title, item.observed, initialValue, (value) => saveDecision(entry, decision, value))
  ) {
    await promptForUpdateRule(item.row, item.column);
  }
}

const decideCurrentEntry = (decision) => decideEntry(cursor.current, decision);

// Confirm the acceptance of every filtered suggestion. The default is only those that reach `threshold`.
async function promptForAcceptAll(threshold) {
  const summarize = async (minConfidence) => {
    const selection = { ...filter, min_confidence: minConfidence };
    return { selection, ...(await callApi("summarize_suggestions", { selection })) };
  };
  const [all, confident] = [await summarize(0), await summarize(threshold)];
  const createAction = (label, key, { selection, cell_count: cellCount }) => ({
    label,
    key,
    run: () => saveDecision({ selection, cellCount }, "accept"),
  });
  const [allCount, confidentCount] = [all.suggestion_count, confident.suggestion_count];
  const warning =
    confidentCount < allCount &&
    `${formatCount(allCount - confidentCount, "suggestion is", "suggestions are")} below the threshold of ` +
      `${formatPercent(threshold)}. The lowest has a confidence of ${formatPercent(all.min_confidence)}.`;
  const description =
    `holo expects ${all.expected_wrong.toFixed(1)} of all ${formatNumber(allCount)} to be wrong. ` +
    "Retraining treats each accepted suggestion as correct.";
  const actions = [
    warning &&
      confidentCount &&
      createAction(`Accept the ${formatNumber(confidentCount)} confident`, "Enter", confident),
    createAction(`Accept all ${formatNumber(allCount)}`, warning ? "A" : "Enter", all),
  ];
  await showDialog(
    `Accept ${formatCount(allCount, "suggestion")}?`,
    [warning && createElement("p.note", {}, warning), createElement("p.faint", {}, description)],
    actions.filter(Boolean),
  );
}

// Return the cursor item of `item`, which is a pattern, with `statuses`, or a cell.
// `itemSelection` narrows `filter` to the item's cells.
function createEntry(selector, key, item, itemSelection, content) {
  const cellCount = item.cells ?? 1;
  const statusCounts = item.statuses ?? { [item.status]: 1 };
  const decidedCount =
    cellCount - (statusCounts.open ?? 0) - (statusCounts.labelled ?? 0) - (statusCounts.mapped ?? 0);
  const isApplicable = {
    accept: item.after,
    reject: true,
    edit: !(item.values > 1),
    neither: true,
    reopen: decidedCount,
  };
  const visibleDecisions = Object.keys(DECISIONS).filter((decision) => decision !== "reopen" || decidedCount);
  const isReadOnly = statusCounts.labelled === cellCount; // set by another labels file
  const enabledDecisions = isReadOnly ? [] : visibleDecisions.filter((decision) => isApplicable[decision]);
  const selection = { ...filter, ...itemSelection };
  const entry = { key, item, selection, cellCount, enabledDecisions };
  const buttons = visibleDecisions.map((decision) => {
    const { label, tooltip } = DECISIONS[decision];
    const decideClickedEntry = () => {
      cursor.selectKey(key);
      return decideEntry(entry, decision);
    };
    const disabled = !enabledDecisions.includes(decision);
    return createTaskButton("", label, "", decideClickedEntry, { title: tooltip, disabled });
  });
  const selectEntry = () => {
    cursor.selectKey(key);
    return toggleCurrentPattern();
  };
  const onclick = (event) => event.detail < 2 && getSelection().isCollapsed && enqueueUpdate(selectEntry);
  entry.element = createElement(selector, { onclick }, content, createElement("span.decisions", {}, buttons));
  return entry;
}

function toggleCurrentPattern() {
  const { key, item } = cursor.current ?? {};
  if (!item?.statuses) return SKIP_RENDER;
  Object.assign(viewState, { expandedKey: viewState.expandedKey === key ? null : key, cellOffset: 0 });
}

// Return the entries of a page of the cells of `pattern`, and their pagination.
async function createCellEntries(pattern) {
  const selection = { ...filter, like: pattern.cell };
  const page = await callApi("list_cells", { selection, offset: viewState.cellOffset });
  const entries = page.cells.map((cell, index) =>
    createEntry("div.entry.cell", `cell ${cell.cell}`, cell, { cell: cell.cell }, [
      renderCellSummary(cell, `row ${cell.row}`),
      renderRowContext(page.names, page.rows[index].texts, cell.column),
    ]),
  );
  return [entries, createPagination(page, "cell", (offset) => (viewState.cellOffset = offset))];
}

function renderToolbar(page, { last_threshold: threshold }) {
  const createFilterSelect = (name, label, options, selectedValue) =>
    createSelect(name, label, options, selectedValue, (value) => updateFilter({ [name]: value }));
  const columns = [...new Set([...page.columns, filter.column])].filter((name) => name !== null);
  const columnOptions = [[null, "All columns"], ...columns.map((name) => [name, name])];
  const kindOptions = [[null, "All kinds"], ...Object.entries(page.kinds)];
  const acceptAllLabel = `Accept all ${formatNumber(page.suggestions)}…`;
  return createElement(
    "div.tools",
    {},
    createFilterSelect("show", "Which cells", STATUS_OPTIONS, filter.show),
    createFilterSelect("column", "Column", columnOptions, filter.column),
    createFilterSelect("kind", "Kind", kindOptions, filter.kind),
    createFilterSelect("order", "Order", ORDER_OPTIONS, viewState.order),
    createSearchInput(filter.search, (search) => updateFilter({ search })),
    !["decided", "all"].includes(filter.show) &&
      page.suggestions > 1 &&
      createTaskButton(".align-end", acceptAllLabel, "", () => promptForAcceptAll(threshold)),
  );
}

function getEmptyMessage(state) {
  if (filter.search || filter.column !== null || filter.kind !== null) return "No cell matches.";
  if (filter.show !== "open") return "There is no such cell.";
  return state.decided
    ? `Every suspect cell is decided. ${state.replay ? "Retrain to find more, or export" : "Export the table"}.`
    : "No cell looks wrong.";
}

export const repairsView = {
  title: "Repairs",
  getBadgeCount: (state) => state.open,
  get isLive() {
    return !cursor.current && !filter.search;
  },
  keyBindings: {
    ...cursor.keyBindings,
    Enter: toggleCurrentPattern,
    a: () => decideCurrentEntry("accept"),
    r: () => decideCurrentEntry("reject"),
    e: () => decideCurrentEntry("edit"),
    n: () => decideCurrentEntry("neither"),
    o: () => decideCurrentEntry("reopen"),
  },
  async renderContent(state) {
    const parameters = { selection: filter, offset: cursor.offset, order: viewState.order };
    const page = await callApi("list_patterns", parameters);
    const [entries, listElements] = [[], []];
    for (const pattern of page.patterns) {
      const key = `pattern ${state.result} ${pattern.pattern}`;
      const isExpanded = key === viewState.expandedKey;
      const summary = renderPatternSummary(pattern, isExpanded);
      const [cellEntries, pagination] = isExpanded ? await createCellEntries(pattern) : [[]];
      const patternEntries = [
        createEntry("div.entry.clickable", key, pattern, { like: pattern.cell }, summary),
        ...cellEntries,
      ];
      entries.push(...patternEntries);
      listElements.push(...patternEntries.map(({ element }) => element), pagination);
    }
    cursor.setItems(entries, page);
    return [
      renderToolbar(page, state),
      entries.length
        ? [renderShortcuts(SHORTCUTS), createElement("div.card.flush", {}, listElements)]
        : createEmptyState(getEmptyMessage(state)),
      cursor.createPagination("pattern"),
    ];
  },
};
