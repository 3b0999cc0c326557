// Export view: the reviewed table, the output files, and the command that replays the review.
import { createTaskButton } from "./controls.js";
import { createButton, createElement, formatCount, formatNumber } from "./dom.js";
import { callApi, showToast } from "./session.js";

const getFileUrl = (fileName) => `files/${encodeURIComponent(fileName)}`;
const downloadFile = (name) => createElement("a", { href: getFileUrl(name), download: name }).click();
const createRetrainButton = () => createTaskButton("", "Retrain now", "", () => callApi("start_training"));
const createCard = (title, ...children) =>
  createElement("div.card", {}, createElement("h3", {}, title), children);

async function exportTable() {
  const { name, path } = await callApi("export_table");
  showToast(`Wrote ${path}`);
  downloadFile(name);
}

function renderCleaningSummary({ rows: rowCount, changed: changedCount, open: openCount }) {
  const undecidedNote = openCount
    ? `${formatCount(openCount, "suspect cell")} still undecided will be as holo left them.`
    : "Every suspect cell is decided.";
  const rowSummary = `${formatCount(rowCount, "row")} in the input's format`;
  const changeSummary = `${formatCount(changedCount, "cell")} changed`;
  return createCard(
    "The current table",
    createElement("p", {}, `${rowSummary}, with ${changeSummary}. ${undecidedNote}`),
    createTaskButton(".primary.large", "Export the table", "", exportTable),
  );
}

function renderMatchingSummary({
  command,
  counts,
  files: [tableName],
  unlearned,
  threshold,
  trained_threshold,
}) {
  const summary =
    command === "link"
      ? formatCount(counts.matches, "match", "matches")
      : `${formatNumber(counts.rows)} rows in ${formatCount(counts.clusters, "cluster")}`;
  const isStale = unlearned || threshold !== trained_threshold;
  return createCard(
    "The result",
    createElement("p", {}, `${summary}.`),
    isStale
      ? createElement("p.note", {}, "The files below lack your latest changes. ", createRetrainButton())
      : createElement("p.faint", {}, "The files below include all your answers."),
    createButton(".primary.large", `Download ${tableName}`, "", () => downloadFile(tableName)),
  );
}

// State whether the replay command reproduces the export.
function renderReplayNote({ command, unlearned, threshold }) {
  if (command !== "clean") return createElement("p", {}, "This command repeats the run with your answers.");
  if (!threshold) {
    const note = "This command learns from your decisions. It only flags cells, and so changes none.";
    return createElement("p", {}, note);
  }
  if (!unlearned) return createElement("p", {}, "This command gives the same table.");
  return createElement(
    "p.note",
    {},
    "This command also learns from your latest decisions, so other cells may differ until you retrain. ",
    createRetrainButton(),
  );
}

function renderFileLink(fileName) {
  const target = fileName.endsWith(".html") ? "_blank" : "";
  return createElement("a", { href: getFileUrl(fileName), target }, fileName);
}

export const exportView = {
  title: "Export",
  isLive: true,
  async renderContent(state) {
    return [
      createElement("h2", {}, "Export"),
      createElement("p.faint", {}, "Files are written to the output directory. Your input is never changed."),
      state.changed !== undefined ? renderCleaningSummary(state) : renderMatchingSummary(state),
      createCard("Files", createElement("div.tools.files", {}, state.files.map(renderFileLink))),
      state.replay &&
        createCard("Replay", renderReplayNote(state), createElement("pre", { id: "replay" }, state.replay)),
    ];
  },
};
