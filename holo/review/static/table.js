// Table view: a paginated grid of the current values, for correcting any editable cell.
import { createRowInput, createSearchInput } from "./controls.js";
import { ListCursor } from "./cursors.js";
import {
  clampIndex,
  createElement,
  createEmptyState,
  createTag,
  formatCount,
  getDisplayStatus,
  renderShortcuts,
  renderValue,
} from "./dom.js";
import { promptForUpdateRule, promptForValue } from "./editing.js";
import { callApi, enqueueUpdate, session, SKIP_RENDER, submitChange } from "./session.js";

const SHORTCUTS = [
  ["↑ ↓ ← →", "move"],
  ["E", "or a click corrects a cell"],
  ["/", "search"],
  ["G", "go to row"],
];
const cursor = new ListCursor(); // over the rows; the element of an item is its cell in `viewState.column`
const viewState = { search: "", column: null };
let page; // the displayed response of api/list_rows
let rowElements = [];

/** Clear the search, and move the cursor to a cell at the next rendering. */
export function goToCell(row, column = viewState.column) {
  const rowCount = session.state.rows;
  if (row >= rowCount) {
    throw new Error(`There is no row ${row}. The table has ${formatCount(rowCount, "row")}, indexed from 0.`);
  }
  Object.assign(viewState, { search: "", column });
  cursor.goToPage(row);
  cursor.requestKey(row);
}

async function editCurrentCell() {
  const { column } = viewState;
  const columnIndex = page.names.indexOf(column);
  if (!cursor.current || !page.editable[columnIndex]) return SKIP_RENDER;
  const { row, texts, notes } = cursor.current.record;
  const currentValue = texts[columnIndex];
  const observedValue = notes[columnIndex]?.observed ?? currentValue;
  const saveValue = (value) =>
    submitChange("correct_row", { row, values: { [column]: value } }, () => `Set ${column} of row ${row}`);
  if (await promptForValue(`${column}, row ${row}`, observedValue, currentValue, saveValue)) {
    await promptForUpdateRule(row, column);
  }
}

function selectColumn(columnIndex) {
  columnIndex = clampIndex(columnIndex, page.names.length);
  viewState.column = page.names[columnIndex];
  cursor.current?.element.classList.remove("current");
  const items = page.rows.map((record, index) => ({
    key: record.row,
    record,
    element: rowElements[index].cells[columnIndex + 1],
  }));
  cursor.setItems(items, page);
  return cursor.selectKey(cursor.current?.key);
}

const moveColumnCursor = (direction) => selectColumn(page.names.indexOf(viewState.column) + direction);

function renderCell({ row, texts, notes }, columnIndex) {
  const cell = notes[columnIndex]; // undefined unless the cell is suspect or decided
  const extraClasses = [cell && getDisplayStatus(cell), page.editable[columnIndex] ? "editable" : "faint"];
  const title = cell
    ? [cell.changed && `Was: ${cell.observed || "blank"}`, cell.reason].filter(Boolean).join("\n")
    : "";
  const editClickedCell = () => {
    selectColumn(columnIndex);
    cursor.selectKey(row);
    return cursor.current?.key === row && editCurrentCell();
  };
  const onclick = (event) => event.detail < 2 && enqueueUpdate(editClickedCell);
  return createElement("td", { extraClasses, title, onclick }, renderValue(texts[columnIndex]));
}

function renderRow(record) {
  const cells = page.names.map((_, columnIndex) => renderCell(record, columnIndex));
  return createElement("tr", {}, createElement("td.faint", {}, record.row), cells);
}

function renderGrid() {
  const headerCells = ["row", ...page.names].map((name) => createElement("th", {}, name));
  const table = createElement(
    "table.rows",
    {},
    createElement("thead", {}, createElement("tr", {}, headerCells)),
    createElement("tbody", {}, rowElements),
  );
  return createElement("div.card.flush.grid", { id: "table-grid" }, table);
}

export const tableView = {
  title: "Table",
  keyBindings: {
    ...cursor.keyBindings,
    Enter: editCurrentCell,
    e: editCurrentCell,
    ArrowRight: () => moveColumnCursor(1),
    ArrowLeft: () => moveColumnCursor(-1),
  },
  async renderContent() {
    page = await callApi("list_rows", { offset: cursor.offset, search: viewState.search });
    rowElements = page.rows.map(renderRow);
    viewState.column ??= page.names[page.editable.indexOf(true)];
    moveColumnCursor(0);
    const searchInput = createSearchInput(viewState.search, (search) => {
      viewState.search = search;
      cursor.goToPage(0);
    });
    const legend = [createTag("repaired"), createTag("flagged"), createTag("yours", "edited")];
    return [
      createElement(
        "div.tools",
        {},
        searchInput,
        createRowInput(goToCell),
        createElement("span.align-end", {}, legend),
      ),
      renderShortcuts(SHORTCUTS),
      page.rows.length ? renderGrid() : createEmptyState("No row matches."),
      cursor.createPagination("row"),
    ];
  },
};
