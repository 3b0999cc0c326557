// The page header. Its height is constant, so that a status change never moves the view under the pointer.
import { flattenChildren, formatCount, getById } from "./dom.js";
import { session, showToast } from "./session.js";

let previousState = null;

/** Show `message` below the header. An empty one hides the banner. */
export function setErrorBanner(message) {
  getById("trouble").hidden = !message;
  getById("trouble").firstChild.textContent = message;
}

function formatTally({ decided, changed, external_count: externalCount, external_files: externalFiles }) {
  return flattenChildren([
    `${formatCount(decided, "decision")} saved`,
    externalCount > 0 && `${formatCount(externalCount, "label")} from ${externalFiles.join(", ")}`,
    changed !== undefined && `${formatCount(changed, "cell")} changed`,
  ]).join(" · ");
}

/** Render `state`. `isViewOutdated` is true if the view lacks changes that were made elsewhere. */
export function renderHeader(state, isViewOutdated) {
  const { title, training, unlearned, threshold, trained_threshold } = state;
  const isTraining = training.status === "running";
  const hasNewResult = state.result !== state.latest_result;
  document.title = `${title} · holo review`;
  getById("title").textContent = title;
  getById("tally").textContent = formatTally(state);
  getById("undo").disabled = !session.undoStack.length;
  Object.assign(getById("retrain"), { disabled: isTraining, hidden: !state.replay });
  getById("retrain").classList.toggle("primary", unlearned || threshold !== trained_threshold);
  getById("training").hidden = !isTraining;
  getById("step").textContent = isTraining ? `Retraining, ${training.seconds} s: ${training.step}` : "";
  getById("load").hidden = isTraining || !(hasNewResult || isViewOutdated);
  getById("load").firstChild.textContent = hasNewResult ? "Load the new result " : "Load outside changes ";
  setErrorBanner(
    training.error ? `Retraining failed, and the previous result is unchanged. ${training.error}` : "",
  );
  if (previousState?.training.status === "running" && training.status === "done") showToast("Retrained");
  previousState = state;
}
