// Columns view: a column's profile, its proposed value clusters and format changes, and its values with counts.
// A decision maps distinct values, so it applies to all their cells.
import { createPagination, createSearchInput, createSelect, createTaskButton } from "./controls.js";
import { ListCursor } from "./cursors.js";
import { promptForText } from "./dialogs.js";
import {
  createCaption,
  createElement,
  createEmptyState,
  createTag,
  formatCount,
  formatNumber,
  formatPercent,
  renderChange,
  renderShortcuts,
  renderValue,
} from "./dom.js";
import { MasterDetailView } from "./master-detail.js";
import { renderProfile } from "./profile.js";
import { callApi, enqueueUpdate, SKIP_RENDER, submitChange } from "./session.js";

const MAX_FORMAT_EXAMPLES = 4;
// The key of a list is "<route>:<option>". The API calls a cluster or a format change a group, and a current
// value a facet.
const LIST_OPTIONS = [
  ["groups:open", "Proposals to review"],
  ["groups:decided", "Decided"],
  ["facets:count", "Values, most cells first"],
  ["facets:rarity", "Values, fewest cells first"],
  ["facets:text", "Values, A to Z"],
];
const SHORTCUTS = [
  ["J K", "move"],
  ["Enter", "show variants"],
  ["A", "accept"],
  ["R", "keep unchanged"],
  ["E", "rename"],
  ["X", "select"],
  ["M", "merge selected"],
  ["O", "reopen"],
  ["V", "proposals or values"],
];
const DECISIONS = {
  accept: { key: "a", label: "Accept", messagePrefix: "Accepted the change of" },
  reject: { key: "r", label: "Keep", messagePrefix: "Kept the original of" },
  rename: { key: "e", label: "Rename", messagePrefix: "Renamed" },
  reopen: { key: "o", label: "Reopen", messagePrefix: "Reopened" },
};
const viewState = { columnSearch: "", list: null, search: "", expandedKey: null, memberOffset: 0 };
const cursor = new ListCursor();
const selectedEntries = new Map(); // by key; the selection persists across searches and pages

function updateList(changes) {
  Object.assign(viewState, changes, { expandedKey: null });
  if ("list" in changes) selectedEntries.clear();
  cursor.goToPage(0);
}

// `entries` have the same column and scope. The server refuses the decision if their value count has changed.
async function saveDecision(entries, verdict, text = "") {
  const [{ key, selection }] = entries;
  const parameters = {
    selection: { ...selection, codes: entries.map(({ item }) => item.code) },
    count: entries.reduce((sum, { item }) => sum + (item.value_count ?? 1), 0),
    verdict,
    text,
  };
  const formatMessage = ({ cells }) =>
    `${DECISIONS[verdict].messagePrefix} ${formatCount(cells, "cell")} of ${selection.column}`;
  await submitChange("map_values", parameters, formatMessage, () => cursor.requestKey(key));
  selectedEntries.clear();
}

// Prompt for the one value that all `entries` get. The default is that of the entry with the most cells.
function promptForCanonicalValue(entries) {
  const items = entries.map(({ item }) => item).sort((left, right) => right.cell_count - left.cell_count);
  const prompt = {
    title: items.length > 1 ? `Merge ${items.length} values` : "Rename a value",
    description: createElement(
      "span.chips",
      {},
      items.map((item) => renderChip(renderValue(item.target), item)),
    ),
    label: "The canonical value",
    text: items[0].target,
  };
  return promptForText(prompt, (text) => saveDecision(entries, "rename", text));
}

function decideEntry(entry, verdict) {
  if (!entry?.verdicts.includes(verdict)) return SKIP_RENDER;
  return verdict === "rename" ? promptForCanonicalValue([entry]) : saveDecision([entry], verdict);
}

function mergeSelectedEntries() {
  if (selectedEntries.size < 2) throw new Error("Select at least two values first, with X.");
  return promptForCanonicalValue([...selectedEntries.values()]);
}

function toggleSelection(entry) {
  const checkbox = entry?.element.querySelector("input");
  if (!checkbox) return SKIP_RENDER;
  if (!selectedEntries.delete(entry.key)) selectedEntries.set(entry.key, entry);
  checkbox.checked = selectedEntries.has(entry.key);
  document.querySelector("#merge span").textContent = formatMergeLabel();
  return SKIP_RENDER;
}

function toggleExpansion(entry) {
  if (!entry || entry.selection.scope === "value") return SKIP_RENDER;
  Object.assign(viewState, {
    expandedKey: viewState.expandedKey === entry.key ? null : entry.key,
    memberOffset: 0,
  });
}

const formatMergeLabel = () => `Merge ${selectedEntries.size} selected`;

const renderChip = (content, { cell_count: cellCount, is_open: isOpen, is_applied: isApplied }) =>
  createElement(
    "span.chip",
    { extraClasses: isOpen && !isApplied && "flagged" },
    content,
    createCaption(formatNumber(cellCount)),
  );

function renderGroupSummary(group) {
  const {
    members,
    probability,
    is_cluster: isCluster,
    open_count: openCount,
    unapplied_count: unappliedCount,
  } = group;
  const chips = isCluster
    ? members.map((member) => renderChip(renderValue(member.observed), member))
    : members
        .slice(0, MAX_FORMAT_EXAMPLES)
        .map((member) => renderChip(renderChange(...member.segments), member));
  const omittedCount = group.value_count - chips.length;
  return [
    createElement(
      "span",
      {},
      createElement("span.target", {}, isCluster ? renderValue(group.target) : group.kind),
      " ",
      openCount > unappliedCount &&
        createTag(`${formatCount(openCount - unappliedCount, "value")} repaired`, "repaired"),
      unappliedCount > 0 && createTag(`${formatNumber(unappliedCount)} only proposed`, "flagged"),
      group.decided_count > 0 && createTag(`${formatNumber(group.decided_count)} decided`, "mapped"),
      probability !== null &&
        createCaption(
          ` ${openCount > 1 && probability < 1 ? "≥ " : ""}${formatPercent(probability)} confidence`,
        ),
    ),
    createElement(
      "span.reason.chips",
      {},
      chips,
      omittedCount > 0 && createCaption(`and ${formatNumber(omittedCount)} more`),
    ),
  ];
}

const renderFacetSummary = (facet) =>
  createElement(
    "span",
    {},
    createElement("span.target", {}, renderValue(facet.target)),
    " ",
    facet.decided_count > 0 && createTag("decided", "mapped"),
  );

function renderMemberSummary(member) {
  const { observed, target, segments, probability, reason, is_open: isOpen } = member;
  return [
    createElement(
      "span",
      {},
      observed === target ? renderValue(observed) : renderChange(...segments),
      " ",
      member.is_decided && createTag(member.is_external ? "from --mappings" : "decided", "mapped"),
      isOpen && (member.is_applied ? createTag("repaired") : createTag("only proposed", "flagged")),
      isOpen && createCaption(` ${formatPercent(probability)} confidence`),
    ),
    isOpen && reason && createElement("span.reason.small.faint", {}, reason),
  ];
}

// Return the decisions that apply to `item`, which is a group, a facet or a single value.
function listVerdicts(item, scope) {
  const isOpen = item.open_count ?? item.is_open;
  const isApplicable = {
    accept: isOpen,
    reject: scope === "value" ? item.observed !== item.target : scope === "group",
    rename: scope !== "group" || item.is_cluster,
    reopen: item.is_reopenable,
  };
  return Object.keys(DECISIONS).filter((verdict) => isApplicable[verdict]);
}

// Return the cursor item of `item`, whose `scope` is "group", "facet" or "value".
function createEntry(column, scope, item, isEditable) {
  const isFormatChange = scope === "group" && !item.is_cluster;
  const key = `${scope} ${scope === "value" || isFormatChange ? item.code : item.target}`;
  const verdicts = isEditable ? listVerdicts(item, scope) : [];
  const entry = { key, item, verdicts, selection: { column, scope, codes: [item.code] } };
  const runOnEntry = (task) => () => {
    cursor.selectKey(key);
    return task(entry);
  };
  const buttons = verdicts.map((verdict) =>
    createTaskButton(
      "",
      DECISIONS[verdict].label,
      "",
      runOnEntry(() => decideEntry(entry, verdict)),
    ),
  );
  const isSelectable = scope !== "value" && verdicts.includes("rename");
  const checkbox =
    isSelectable &&
    createElement("input", {
      type: "checkbox",
      ariaLabel: "Select",
      checked: selectedEntries.has(key),
      tabIndex: -1,
    });
  const onclick = ({ target, detail }) => {
    if (target === checkbox) {
      target.blur();
      enqueueUpdate(runOnEntry(toggleSelection));
    } else if (detail < 2 && getSelection().isCollapsed) enqueueUpdate(runOnEntry(toggleExpansion));
  };
  const renderSummary = { group: renderGroupSummary, facet: renderFacetSummary, value: renderMemberSummary }[
    scope
  ];
  const expandIcon = key === viewState.expandedKey ? "▾" : "▸";
  entry.element = createElement(
    scope === "value" ? "div.entry.cell" : "div.entry.clickable",
    { onclick },
    createElement("span.name", {}, checkbox, formatCount(item.cell_count, "cell")),
    item.value_count > 1 &&
      createElement("span.size.small.faint", {}, `${expandIcon} ${formatCount(item.value_count, "value")}`),
    renderSummary(item),
    createElement("span.decisions", {}, buttons),
  );
  return entry;
}

// Return the page of the current list, and the scope of its items. Without proposals, start with the values.
async function fetchList(column) {
  const [route, option] = (viewState.list ?? "groups:open").split(":");
  const parameters = { column, search: viewState.search, offset: cursor.offset };
  const page = await callApi(`list_${route}`, {
    ...parameters,
    [route === "groups" ? "show" : "order"]: option,
  });
  const isDefault = viewState.list === null;
  viewState.list ??= page.count ? "groups:open" : "facets:count";
  return isDefault && !page.count ? fetchList(column) : [page, route === "groups" ? "group" : "facet"];
}

async function renderDetail(column, navigationButtons) {
  const [page, scope] = await fetchList(column);
  const [entries, listElements] = [[], []];
  const appendEntry = (itemScope, item) => {
    entries.push(createEntry(column, itemScope, item, page.is_editable));
    listElements.push(entries.at(-1).element);
    return entries.at(-1);
  };
  for (const item of page.items) {
    const { key, selection } = appendEntry(scope, item);
    if (key !== viewState.expandedKey) continue;
    const memberPage = await callApi("list_members", { selection, offset: viewState.memberOffset });
    for (const member of memberPage.items) appendEntry("value", member);
    listElements.push(createPagination(memberPage, "value", (offset) => (viewState.memberOffset = offset)));
  }
  cursor.setItems(entries, page);
  const mergeLabel = createElement("span", {}, formatMergeLabel());
  return [
    createElement(
      "div.tools",
      {},
      createElement("h2", {}, column),
      !page.is_editable && createTag("read-only"),
      navigationButtons,
    ),
    renderProfile(column),
    createElement(
      "div.tools",
      {},
      createSelect("list", "List", LIST_OPTIONS, viewState.list, (list) => updateList({ list })),
      createSearchInput(viewState.search, (search) => updateList({ search })),
      createTaskButton(".align-end", mergeLabel, "M", mergeSelectedEntries, {
        id: "merge",
        disabled: !page.is_editable,
      }),
    ),
    renderShortcuts(SHORTCUTS),
    entries.length
      ? createElement("div.card.flush", {}, listElements)
      : createEmptyState(
          viewState.search ? "No value matches." : "Nothing is listed here. Choose Values to see them all.",
        ),
    cursor.createPagination(scope === "group" ? "proposal" : "value"),
  ];
}

export const columnsView = new MasterDetailView({
  title: "Columns",
  noun: "column",
  emptyMessage: "No column matches.",
  shortcuts: [["/", "search"]],
  fetchPage: (offset) => callApi("list_columns", { offset, search: viewState.columnSearch }),
  getKey: ({ name }) => name,
  renderToolbar: () =>
    createSearchInput(viewState.columnSearch, (search) => {
      viewState.columnSearch = search;
      columnsView.cursor.goToPage(0);
    }),
  renderEntry: (column) => [
    createElement("span.name", {}, column.name),
    createElement("span.size.small.faint", {}, column.type),
    createElement(
      "span",
      {},
      formatCount(column.value_count, "distinct value"),
      " ",
      column.changed_count > 0 &&
        createTag(`${formatCount(column.changed_count, "cell")} changed`, "repaired"),
      column.open_count > 0 && createTag(`${formatNumber(column.open_count)} to review`, "flagged"),
    ),
    createElement("span.reason.preview.faint", {}, column.top_values.filter(Boolean).join(" · ")),
  ],
  onOpen: () => updateList({ list: null, search: "" }),
  renderDetail,
  detailKeyBindings: {
    ...cursor.keyBindings,
    ...Object.fromEntries(
      Object.entries(DECISIONS).map(([verdict, { key }]) => [
        key,
        () => decideEntry(cursor.current, verdict),
      ]),
    ),
    Enter: () => toggleExpansion(cursor.current),
    x: () => toggleSelection(cursor.current),
    " ": () => toggleSelection(cursor.current),
    m: mergeSelectedEntries,
    v: () => updateList({ list: viewState.list.startsWith("groups") ? "facets:count" : "groups:open" }),
  },
});
