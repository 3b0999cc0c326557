// Run view: the notes of the displayed run, and its differences from the preceding one.
import { candidatesView } from "./candidates.js";
import { clustersView } from "./clusters.js";
import { createTaskButton } from "./controls.js";
import { ListCursor } from "./cursors.js";
import {
  createCaption,
  createElement,
  createEmptyState,
  createTag,
  formatCount,
  renderChange,
  renderShortcuts,
  renderValue,
} from "./dom.js";
import { callApi, enqueueUpdate, navigateTo } from "./session.js";
import { goToCell } from "./table.js";

const MAX_INLINE_NOTES = 2;
const cursor = new ListCursor();
const dismissedNotes = new Set();

/** Render the notes that the user has not dismissed, for display above any other view. */
export function renderNotes(state) {
  const notes = state.notes.filter((note) => !dismissedNotes.has(note));
  if (!notes.length) return null;
  const omittedCount = notes.length - MAX_INLINE_NOTES;
  return createElement(
    "div.note.notes.small",
    {},
    createElement(
      "div",
      {},
      notes.slice(0, MAX_INLINE_NOTES).map((note) => createElement("div", {}, note)),
      omittedCount > 0 && createElement("a", { href: "#run" }, formatCount(omittedCount, "more note")),
    ),
    createTaskButton(".link", "Dismiss", "", () => notes.forEach((note) => dismissedNotes.add(note))),
  );
}

function describeCellChange(change) {
  const { column, row, observed, segments, old_status: oldStatus, new_status: newStatus } = change;
  const isValueChanged = change.old_value !== change.new_value;
  return {
    name: column,
    size: change.cell_count > 1 ? formatCount(change.cell_count, "cell") : `row ${row}`,
    content: isValueChanged ? renderChange(...segments) : renderValue(observed),
    tag: createTag(newStatus === "unflagged" ? `no longer ${oldStatus}` : newStatus, newStatus),
    caption: ["Before retraining: ", oldStatus, ". The table has ", renderValue(observed)],
    open: () => {
      goToCell(row, column);
      navigateTo("table");
    },
  };
}

function describeClusterChange({ row, size, preview, old_count: oldCount, old_size: oldSize }) {
  return {
    name: `row ${row}`,
    size: formatCount(size, "row"),
    content: preview,
    tag: oldCount > 1 ? createTag("merged", "repaired") : createTag("split", "flagged"),
    caption:
      oldCount > 1 ? `Has rows from ${oldCount} earlier clusters` : `Was in a cluster of ${oldSize} rows`,
    open: () => {
      clustersView.openItem(row);
      navigateTo("clusters");
    },
  };
}

function describeLinkChange({ row, matched, preview, right_row: rightRow, right_preview: rightPreview }) {
  return {
    name: `left row ${row}`,
    size: `right row ${rightRow}`,
    content: preview,
    tag: matched ? createTag("matched", "repaired") : createTag("no longer matched", "flagged"),
    caption: rightPreview,
    open: () => {
      candidatesView.openItem(`0:${row}`);
      navigateTo("candidates");
    },
  };
}

async function renderChanges({ command, change_count: changeCount }) {
  const page = await callApi("list_changes", { offset: cursor.offset });
  const describeChange =
    { dedupe: describeClusterChange, link: describeLinkChange }[command] ?? describeCellChange;
  const items = page.changes.map(describeChange).map(({ name, size, content, tag, caption, open }, index) => {
    const element = createElement(
      "div.entry.clickable",
      { onclick: () => getSelection().isCollapsed && enqueueUpdate(open) },
      createElement("span.name", {}, name),
      createElement("span.size.small.faint", {}, size),
      createElement("span", {}, content, " ", tag),
      createElement("span.reason", {}, createCaption(caption)),
    );
    return { key: page.offset + index, element, open };
  });
  cursor.setItems(items, page);
  if (changeCount === null) return createEmptyState("Retrain to see what your decisions change elsewhere.");
  if (!changeCount) return createEmptyState("Retraining changed nothing beyond your decisions.");
  return [
    renderShortcuts([
      ["J K", "move"],
      ["Enter", "open"],
    ]),
    createElement(
      "div.card.flush",
      {},
      items.map(({ element }) => element),
    ),
    cursor.createPagination("change"),
  ];
}

export const runView = {
  title: "Run",
  isLive: true,
  getBadgeCount: (state) => state.change_count + state.notes.length,
  keyBindings: { ...cursor.keyBindings, Enter: () => cursor.current?.open() },
  async renderContent(state) {
    return [
      createElement("h2", {}, "Notes"),
      state.notes.map((note) => createElement("p.note", {}, note)),
      !state.notes.length && createElement("p.faint", {}, "The run has no notes."),
      state.replay && [
        createElement("h2", {}, "Changed by retraining"),
        createElement("p.faint", {}, "Differences from the previous result, other than your own decisions."),
        await renderChanges(state),
      ],
    ];
  },
};
