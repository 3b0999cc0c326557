// Pair views for dedupe and link: each shows two rows side by side, to label as a match or a non-match.
import { promptForStrayRow, showCluster } from "./clusters.js";
import { createTaskButton } from "./controls.js";
import { QueueCursor } from "./cursors.js";
import { showDialog } from "./dialogs.js";
import {
  createElement,
  createEmptyState,
  createTag,
  formatCount,
  formatPercent,
  renderValue,
} from "./dom.js";
import { callApi, followLatestResult, navigateTo, session, SKIP_RENDER, submitChange } from "./session.js";

const MAX_LISTED_CONFLICTS = 9; // each has a digit key
const LABEL_DESCRIPTIONS = { yes: "the same", no: "different" };

function renderComparison({ rows, lines: fields }, isLinkage) {
  const rowLabels = rows.map((row, index) => `${isLinkage ? ["left ", "right "][index] : ""}row ${row}`);
  const headerCells = ["", ...rowLabels].map((label) => createElement("th", {}, label));
  const renderField = ({ name, texts }) =>
    createElement(
      "tr",
      {},
      createElement("th", {}, name),
      texts.map((segments) => createElement("td", {}, renderValue(segments))),
    );
  const nonEmptyFields = fields.filter(({ texts }) => texts.some((segments) => segments.length));
  const table = createElement(
    "table.pair",
    {},
    createElement("thead", {}, createElement("tr", {}, headerCells)),
    createElement("tbody", {}, nonEmptyFields.map(renderField)),
  );
  return createElement("div.card.flush", {}, table);
}

// Show the user's label if there is one, and otherwise the model's prediction.
function renderPairStatus({
  probability,
  matched,
  answer,
  inferred_answer: inferredAnswer,
  is_external: isExternal,
}) {
  if (answer) {
    const source = isExternal ? ` in ${session.state.external_files.join(" or ")}` : "";
    return createTag(`you said ${LABEL_DESCRIPTIONS[answer]}${source}`, answer);
  }
  if (inferredAnswer)
    return createTag(`${LABEL_DESCRIPTIONS[inferredAnswer]}, by your other answers`, inferredAnswer);
  const isIndirect = matched && probability < session.state.trained_threshold;
  const prediction = matched
    ? `matched them${isIndirect ? " through other rows" : ""}`
    : "did not match them";
  const score = probability === null ? "" : `; the pair scores ${formatPercent(probability)}`;
  return createTag(`holo ${prediction}${score}`, matched ? "repaired" : "flagged");
}

// List the earlier answers that a refused one contradicts, and open the one that the user selects.
function showConflicts({ message, details: { conflicts } }) {
  const actions = conflicts.slice(0, MAX_LISTED_CONFLICTS).map(({ rows, match }, index) => ({
    label: `${rows.join(" and ")} are ${LABEL_DESCRIPTIONS[match]}`,
    key: `${index + 1}`,
    run: () => {
      pairViews.answered.cursor.selectKey(rows);
      navigateTo("answered");
    },
  }));
  const clusterAction = { label: "Open the cluster", key: "C", run: () => showCluster(conflicts[0].rows[0]) };
  const description = "Open one of these answers to change it, or correct the cluster as a whole.";
  return showDialog(message, createElement("p.faint", {}, description), [clusterAction, ...actions]);
}

// Create the view of the server's queue `queueName`. `orderText` is appended to "20 pairs left".
function createQueueView(queueName, title, orderText, emptyMessage) {
  const cursor = new QueueCursor();
  const isAnswerList = queueName === "answered";
  let pair; // the displayed response of api/get_pair, whose `count` is the number of pending pairs
  const selectNextPair = () => {
    cursor.move(1);
    followLatestResult();
  };
  // `match` is "yes", "no", or null to remove the label.
  const labelPair = async (match) => {
    const { rows, answer, cluster_size: clusterSize } = pair;
    if (!rows || !(match || answer)) return SKIP_RENDER;
    const message = `Rows ${rows.join(" and ")} are ${LABEL_DESCRIPTIONS[match] ?? "open again"}`;
    try {
      await submitChange(
        "label_pair",
        { rows, match },
        () => message,
        () => cursor.selectKey(rows),
      );
    } catch (error) {
      if (!error.details?.conflicts) throw error;
      return showConflicts(error);
    }
    if (match === "no" && clusterSize > 2) {
      await session.renderPage();
      await promptForStrayRow(rows);
    }
    if (match && !isAnswerList) selectNextPair();
  };
  const keyBindings = {
    y: () => labelPair("yes"),
    n: () => labelPair("no"),
    o: () => labelPair(null),
    c: () => pair.cluster_size > 0 && showCluster(pair.rows[0]),
    s: selectNextPair,
    ArrowRight: selectNextPair,
    ArrowLeft: () => cursor.move(-1),
  };
  async function renderContent({ command }) {
    pair = await callApi("get_pair", { queue: queueName, ...cursor.parameters });
    cursor.setCurrent(pair.rows);
    const backProperties = { isRepeatable: true, disabled: !cursor.hasPrevious };
    const backButton = createTaskButton(
      ".large.align-end",
      "Back",
      "←",
      keyBindings.ArrowLeft,
      backProperties,
    );
    if (!pair.rows) return [createEmptyState(emptyMessage), createElement("div.tools", {}, backButton)];
    const progressText = `${formatCount(pair.count, "pair")} ${isAnswerList ? "answered" : "left"}${orderText}. `;
    return [
      createElement("h2", {}, "Are these the same?"),
      createElement("p.faint", {}, progressText, renderPairStatus(pair)),
      renderComparison(pair, command === "link"),
      createElement(
        "div.tools.action-bar",
        {},
        createTaskButton(".large", "Same", "Y", keyBindings.y),
        createTaskButton(".large", "Different", "N", keyBindings.n),
        pair.answer && !pair.is_external && createTaskButton(".large", "Reopen", "O", keyBindings.o),
        pair.cluster_size > 2 &&
          createTaskButton(".large", `Cluster of ${pair.cluster_size}`, "C", keyBindings.c),
        backButton,
        createTaskButton(".large", "Skip", "S", selectNextPair, { isRepeatable: true }),
      ),
    ];
  }
  return {
    title,
    cursor,
    keyBindings,
    renderContent,
    getBadgeCount: (state) => state[queueName],
    get isLive() {
      return !pair?.rows;
    },
  };
}

export const pairViews = {
  questions: createQueueView(
    "questions",
    "Questions",
    ", most informative first",
    "No question is left. Retrain to get new ones.",
  ),
  matches: createQueueView("matches", "Matches", ", lowest probability first", "No match is left to check."),
  misses: createQueueView(
    "misses",
    "Near misses",
    ", highest probability first",
    "No near miss is left to check.",
  ),
  answered: createQueueView("answered", "Answered", "", "You have answered no pair yet."),
};
