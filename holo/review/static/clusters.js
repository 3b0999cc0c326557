// Clusters view for dedupe: lists the clusters, and removes rows from one, splits it or merges it.
import {
  createRowInput,
  createSearchInput,
  createSelect,
  createTaskButton,
  parseRowNumber,
} from "./controls.js";
import { ListCursor } from "./cursors.js";
import { promptForText, showDialog } from "./dialogs.js";
import {
  createCaption,
  createElement,
  createTag,
  formatCount,
  formatPercent,
  renderShortcuts,
} from "./dom.js";
import { MasterDetailView } from "./master-detail.js";
import { renderRecords } from "./records.js";
import { callApi, enqueueUpdate, navigateTo, SKIP_RENDER, submitChange } from "./session.js";

const STATUS_OPTIONS = [
  ["all", "All clusters"],
  ["open", "To review"],
  ["confirmed", "Confirmed"],
  ["disputed", "Disputed"],
];
const ORDER_OPTIONS = [
  ["confidence", "Weakest row first"],
  ["size", "Largest first"],
];
const STATUS_CLASSES = { confirmed: "accepted", disputed: "wrong" };
const SHORTCUTS = [
  ["J K", "move"],
  ["X", "select a row"],
  ["1–5", "compare with a similar cluster"],
  ["G", "go to row"],
];
const filter = { show: "all", order: "confidence", search: "" };
const memberCursor = new ListCursor();
const selectedRows = new Set();
let cluster; // the displayed response of api/get_cluster

const renderStatus = ({ status }) => status !== "open" && createTag(status, STATUS_CLASSES[status]);

function updateFilter(changes) {
  Object.assign(filter, changes);
  clustersView.cursor.goToPage(0);
}

async function goToRow(row) {
  const { offset } = await callApi("get_cluster", { row, offset: null });
  clustersView.openItem(row);
  memberCursor.goToPage(offset);
  memberCursor.requestKey(row);
}

/** Open the cluster of `row` from another view. */
export async function showCluster(row) {
  await goToRow(row);
  navigateTo("clusters");
}

// Move `rows` out of the cluster `{row, count}`. Without `rows`, only confirm it.
function submitSplit({ row, count }, rows, onUndo) {
  const subject = rows.length === 1 ? `row ${rows[0]}` : formatCount(rows.length, "row");
  const message = rows.length
    ? `Moved ${subject} out of a cluster of ${count}`
    : `Confirmed a cluster of ${formatCount(count, "row")}`;
  return submitChange("split_cluster", { row, size: count, selected_rows: rows }, () => message, onUndo);
}

async function splitCluster(rows) {
  const { row } = cluster;
  const response = await submitSplit(cluster, rows, () => goToRowOnUndo(rows[0] ?? row));
  clustersView.openKey = response.row;
  selectedRows.clear();
}

function goToRowOnUndo(row) {
  clustersView.openItem(row);
  memberCursor.requestKey(row);
}

async function confirmCluster() {
  await splitCluster([]);
  await clustersView.openAdjacentItem(1);
}

const removeCurrentRow = () => cluster.count > 1 && splitCluster([memberCursor.current.key]);

function splitSelectedRows() {
  if (!selectedRows.size) throw new Error("Select the rows of the other entity first, with X.");
  return splitCluster([...selectedRows]);
}

function toggleCurrentRow() {
  const { key, element } = memberCursor.current;
  if (!selectedRows.delete(key)) selectedRows.add(key);
  element.querySelector("input").checked = selectedRows.has(key);
  return SKIP_RENDER;
}

// Render one table per cluster, all with the same columns. `highlightedRows` are moved to the top.
function renderPreviews(clusters, highlightedRows = []) {
  const fields = clusters[0].lines.map(({ name }, index) => ({
    name,
    texts: clusters.flatMap(({ lines }) => lines[index].texts),
  }));
  return clusters.map(({ row, count, members }, clusterIndex) => {
    const startIndex = clusters.slice(0, clusterIndex).flatMap((other) => other.members).length;
    const leadingCells = members.map((member) => [member.row]);
    const { element, rowElements } = renderRecords(
      `preview-${row}`,
      fields,
      ["row"],
      leadingCells,
      startIndex,
    );
    const highlightedElements = rowElements.filter((_, index) =>
      highlightedRows.includes(members[index].row),
    );
    for (const rowElement of highlightedElements) rowElement.classList.add("current");
    element.querySelector("tbody").prepend(...highlightedElements);
    const omission = members.length < count ? `, of which ${members.length} are shown` : "";
    return [createCaption(`Cluster of ${formatCount(count, "row")}${omission}`), element];
  });
}

// Show the open cluster with the response `other`, and merge them or record that they differ.
function promptForMerge(other) {
  const clusters = [cluster, other];
  const parameters = { rows: clusters.map(({ row }) => row), sizes: clusters.map(({ count }) => count) };
  const submitAnswer = (isMatch, message) =>
    submitChange("merge_clusters", { ...parameters, is_match: isMatch }, () => message);
  return showDialog("Are these clusters the same?", renderPreviews(clusters), [
    {
      label: "Merge",
      key: "Y",
      run: () => submitAnswer(true, `Merged ${other.count + cluster.count} rows`),
    },
    { label: "Keep separate", key: "N", run: () => submitAnswer(false, "Confirmed two separate clusters") },
  ]);
}

async function compareWithNeighbor(index) {
  const neighbor = cluster.neighbors[index];
  if (neighbor) await promptForMerge(await callApi("get_cluster", { row: neighbor.row }));
}

async function promptForMergeRow() {
  let other;
  const prompt = {
    title: "Merge with another cluster",
    description: "Type the number of any row of that cluster.",
    label: "Row number",
    buttonLabel: "Compare",
  };
  const fetchOther = async (text) => {
    other = await callApi("get_cluster", { row: parseRowNumber(text) });
    if (other.row === cluster.row) throw new Error(`Row ${text} is in this cluster already.`);
  };
  if (await promptForText(prompt, fetchOther)) await promptForMerge(other);
}

/**
 * Ask which of two `rows` leaves their cluster, after the user has answered that they differ.
 * That answer alone would leave the choice to the model, which can remove the correct row.
 */
export async function promptForStrayRow(rows) {
  const disputed = await callApi("get_cluster", { row: rows[0], offset: null });
  const description = `Both rows are in a cluster of ${disputed.count}. Removing one confirms the rest.`;
  const removals = rows.map((row, index) => ({
    label: `Remove row ${row}`,
    key: `${index + 1}`,
    run: () => submitSplit(disputed, [row]),
  }));
  await showDialog(
    "Saved. Which row does not belong?",
    [createElement("p.faint", {}, description), renderPreviews([disputed], rows)],
    [{ label: "Open the cluster", key: "C", run: () => showCluster(rows[0]) }, ...removals],
    "Decide later",
  );
}

function renderSummary({ row, size, preview }, ...labels) {
  return [
    createElement("span.name", {}, formatCount(size, "row")),
    createElement("span.size.small.faint", {}, `from row ${row}`),
    createElement("span.preview", {}, preview),
    createElement("span.reason", {}, labels),
  ];
}

function renderNeighbor(neighbor, index) {
  const button = createTaskButton("", "Compare", `${index + 1}`, () => compareWithNeighbor(index));
  const label = neighbor.is_separate
    ? createTag("you said different", "no")
    : createCaption(`Best pair: ${formatPercent(neighbor.probability)}`);
  return createElement(
    "div.entry",
    {},
    renderSummary(neighbor, label),
    createElement("span.decisions", {}, button),
  );
}

function renderMembers() {
  const leadingCells = cluster.members.map(({ row, probability }) => [
    createElement("input", {
      type: "checkbox",
      ariaLabel: `Select row ${row}`,
      checked: selectedRows.has(row),
      tabIndex: -1,
    }),
    row,
    cluster.count > 1 && createCaption(formatPercent(probability)),
  ]);
  const { element, rowElements } = renderRecords(
    `cluster-${cluster.row}`,
    cluster.lines,
    ["", "row", "match"],
    leadingCells,
  );
  const items = cluster.members.map(({ row }, index) => {
    rowElements[index].onclick = ({ target }) =>
      enqueueUpdate(() => {
        memberCursor.selectKey(row);
        if (!target.matches("input")) return SKIP_RENDER;
        target.blur();
        return toggleCurrentRow();
      });
    return { key: row, element: rowElements[index] };
  });
  memberCursor.setItems(items, cluster);
  return element;
}

async function renderDetail(row, navigationButtons) {
  cluster = await callApi("get_cluster", { row, offset: memberCursor.offset });
  const disabled = cluster.count < 2;
  return [
    createElement(
      "div.tools",
      {},
      createElement("h2", {}, `Cluster of ${formatCount(cluster.count, "row")}`),
      renderStatus(cluster),
      createRowInput(goToRow),
      navigationButtons,
    ),
    renderShortcuts(SHORTCUTS),
    renderMembers(),
    memberCursor.createPagination("row"),
    createElement(
      "div.tools",
      {},
      createTaskButton(".primary", "All the same", "Y", confirmCluster, { disabled }),
      createTaskButton("", "Remove this row", "R", removeCurrentRow, { disabled }),
      createTaskButton("", "Split off selected", "S", splitSelectedRows, { disabled }),
      createTaskButton("", "Merge with…", "M", promptForMergeRow),
      createCaption("Each action confirms the resulting clusters."),
    ),
    cluster.neighbors.length > 0 && [
      createElement("h3", {}, "Similar clusters"),
      createElement("div.card.flush", {}, cluster.neighbors.map(renderNeighbor)),
    ],
  ];
}

export const clustersView = new MasterDetailView({
  title: "Clusters",
  noun: "cluster",
  emptyMessage: "No cluster matches.",
  shortcuts: [
    ["/", "search"],
    ["G", "go to row"],
  ],
  fetchPage: (offset) => callApi("list_clusters", { ...filter, offset }),
  getKey: ({ row }) => row,
  renderToolbar: () => [
    createSelect("show", "Which clusters", STATUS_OPTIONS, filter.show, (show) => updateFilter({ show })),
    createSelect("order", "Order", ORDER_OPTIONS, filter.order, (order) => updateFilter({ order })),
    createSearchInput(filter.search, (search) => updateFilter({ search })),
    createRowInput(goToRow),
  ],
  renderEntry: (item) =>
    renderSummary(
      item,
      item.size > 1 && createCaption(`Weakest row: ${formatPercent(item.confidence)} `),
      renderStatus(item),
    ),
  onOpen: () => {
    selectedRows.clear();
    memberCursor.goToPage(0);
  },
  renderDetail,
  detailKeyBindings: {
    ...memberCursor.keyBindings,
    x: toggleCurrentRow,
    " ": toggleCurrentRow,
    y: () => (cluster.count > 1 ? confirmCluster() : clustersView.openAdjacentItem(1)),
    r: removeCurrentRow,
    s: splitSelectedRows,
    m: promptForMergeRow,
    ...Object.fromEntries([0, 1, 2, 3, 4].map((index) => [index + 1, () => compareWithNeighbor(index)])),
  },
});
