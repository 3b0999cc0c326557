// Candidates view for link: lists the rows of one side, and shows the candidates that compete for one.
// The key of an item is "<side>:<row>", where side 0 is the left table.
import { createRowInput, createSearchInput, createSelect, createTaskButton } from "./controls.js";
import { ListCursor } from "./cursors.js";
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
import { callApi, enqueueUpdate, submitChange } from "./session.js";

const SIDE_NAMES = ["left", "right"];
const SIDE_OPTIONS = [
  [0, "Left rows"],
  [1, "Right rows"],
];
const STATUS_OPTIONS = [
  ["all", "Matched or not"],
  ["matched", "Matched"],
  ["unmatched", "Unmatched"],
];
const filter = { side: 0, show: "all", search: "" };
const candidateCursor = new ListCursor();
let displayed; // the `side` and `row` whose candidates are displayed

function updateFilter(changes) {
  Object.assign(filter, changes);
  candidatesView.cursor.goToPage(0);
}

async function goToRow(side, row) {
  await callApi("get_candidates", { side, row });
  candidatesView.openItem(`${side}:${row}`);
}

// Submit a change to the pair at the cursor. `buildParameters` receives its `[left, right]` rows.
async function submitAnswer(route, description, buildParameters) {
  const { side, row } = displayed;
  const candidate = candidateCursor.current?.key;
  if (candidate === undefined) return;
  const rows = side ? [candidate, row] : [row, candidate];
  const message = `Left row ${rows[0]} and right row ${rows[1]} are ${description}`;
  await submitChange(
    route,
    buildParameters(rows),
    () => message,
    () => {
      candidatesView.openItem(`${side}:${row}`);
      candidateCursor.requestKey(candidate);
    },
  );
}

const labelCandidate = (match, description) =>
  submitAnswer("label_pair", description, (rows) => ({ rows, match }));
const chooseCandidate = () =>
  submitAnswer("choose_candidate", "the only match", () => ({
    ...displayed,
    candidate: candidateCursor.current.key,
  }));
const ACTIONS = {
  c: { label: "Choose only this", run: chooseCandidate },
  y: { label: "Same", run: () => labelCandidate("yes", "the same") },
  n: { label: "Different", run: () => labelCandidate("no", "different") },
  o: { label: "Reopen", run: () => candidateCursor.current?.answer && labelCandidate(null, "open again") },
};

function renderCandidateStatus({ answer, matched, other_matches: otherMatches }, side) {
  const createRowLink = (row) =>
    createTaskButton(".link", `matched to ${SIDE_NAMES[side]} ${row}`, "", () => goToRow(side, row));
  return [
    answer
      ? createTag(answer === "yes" ? "you said same" : "you said different", answer)
      : matched && createTag("matched", "repaired"),
    otherMatches.map((row) => createElement("div", {}, createRowLink(row))),
  ];
}

async function renderDetail(key, navigationButtons) {
  const [side, row] = key.split(":").map(Number);
  const { candidates, lines } = await callApi("get_candidates", { side, row });
  displayed = { side, row };
  const leadingCells = candidates.map((candidate) => [
    `${SIDE_NAMES[1 - side]} ${candidate.row}`,
    candidate.probability !== null && createCaption(formatPercent(candidate.probability)),
    renderCandidateStatus(candidate, side),
  ]);
  const { element, rowElements } = renderRecords(
    `candidates-${key}`,
    lines,
    ["row", "match", ""],
    [[`${SIDE_NAMES[side]} ${row}`, "", ""], ...leadingCells],
  );
  rowElements.shift().classList.add("reference");
  const items = candidates.map((candidate, index) => {
    rowElements[index].onclick = () => enqueueUpdate(() => candidateCursor.selectKey(candidate.row));
    return { key: candidate.row, element: rowElements[index], answer: candidate.answer };
  });
  candidateCursor.setItems(items);
  const buttons = Object.entries(ACTIONS).map(([shortcutKey, { label, run }], index) =>
    createTaskButton(index ? "" : ".primary", label, shortcutKey.toUpperCase(), run, {
      disabled: !items.length,
    }),
  );
  return [
    createElement(
      "div.tools",
      {},
      createElement("h2", {}, `${formatCount(items.length, "candidate")} for ${SIDE_NAMES[side]} row ${row}`),
      createRowInput((otherRow) => goToRow(side, otherRow)),
      navigationButtons,
    ),
    renderShortcuts([
      ["J K", "move"],
      ["G", "go to row"],
    ]),
    element,
    createElement("div.tools", {}, buttons),
  ];
}

export const candidatesView = new MasterDetailView({
  title: "Candidates",
  noun: "row",
  emptyMessage: "No row matches.",
  shortcuts: [
    ["/", "search"],
    ["G", "go to row"],
  ],
  fetchPage: (offset) => callApi("list_linked_rows", { ...filter, offset }),
  getKey: ({ row }) => `${filter.side}:${row}`,
  renderToolbar: () => [
    createSelect("side", "Side", SIDE_OPTIONS, filter.side, (side) => updateFilter({ side })),
    createSelect("show", "Which rows", STATUS_OPTIONS, filter.show, (show) => updateFilter({ show })),
    createSearchInput(filter.search, (search) => updateFilter({ search })),
    createRowInput((row) => goToRow(filter.side, row)),
  ],
  renderEntry: ({ row, preview, probability, match_count: matchCount }) => [
    createElement("span.name", {}, `${SIDE_NAMES[filter.side]} row ${row}`),
    createElement(
      "span.size.small.faint",
      {},
      matchCount ? formatCount(matchCount, "match", "matches") : "unmatched",
    ),
    createElement("span.preview", {}, preview),
    createElement(
      "span.reason",
      {},
      createCaption(`Best unmatched candidate: ${formatPercent(probability)}`),
    ),
  ],
  onOpen: () => candidateCursor.goToPage(0),
  renderDetail,
  detailKeyBindings: {
    ...candidateCursor.keyBindings,
    ...Object.fromEntries(Object.entries(ACTIONS).map(([key, { run }]) => [key, run])),
  },
});
