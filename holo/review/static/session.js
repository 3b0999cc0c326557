// API client, task queue and undo stack.
//
// Tasks run serially, so each key press acts on the page that the previous task rendered. Every request
// names the result and the revision on display: the server reads from that result even if a later run has
// replaced it, and refuses a change to items that were modified after that revision.

const INFO_TOAST_MS = 3000;
const ERROR_TOAST_MS = 9000;

/** A task returns this if it has updated the page itself, so that no rendering follows. */
export const SKIP_RENDER = Symbol("skip render");

export const session = {
  state: null, // the response of api/get_state that the view was rendered from
  pinnedResult: null, // the digest of the result on display, or null to request the latest
  pendingTaskCount: 0,
  undoStack: [],
  renderPage: async () => {}, // assigned by main.js
};
let taskQueue = Promise.resolve();
let toastTimer;

/**
 * POST `parameters` as JSON to `api/<route>` and return the parsed response.
 * On failure, throw an error whose `details` are the response, if there is one.
 */
export async function callApi(route, parameters = {}) {
  const query = new URLSearchParams({
    ...(session.pinnedResult && { result: session.pinnedResult }),
    ...(session.state && { revision: session.state.revision }),
  });
  const request = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(parameters),
  };
  const response = await fetch(`api/${route}?${query}`, request).catch(() => null);
  if (!response || response.status === 403) {
    throw new Error(
      "holo review has stopped. Earlier decisions are saved. Start it again and open its new address.",
    );
  }
  const body = await response.json().catch(() => ({}));
  if (response.ok) return body;
  if (body.is_result_expired) followLatestResult();
  const message =
    body.error ?? `api/${route} failed with HTTP ${response.status}. See the terminal of holo review.`;
  throw Object.assign(new Error(message), { details: body });
}

/** Make the next rendering show the latest result. Call this only when no item is being decided. */
export function followLatestResult() {
  session.pinnedResult = null;
}

export function showToast(message, isError = false) {
  const toast = document.getElementById("toast");
  Object.assign(toast, { textContent: message, hidden: false, className: isError ? "error" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), isError ? ERROR_TOAST_MS : INFO_TOAST_MS);
}

/** Run `task` after all queued tasks. If it throws, show the error in a toast. */
export function enqueueTask(task) {
  session.pendingTaskCount++;
  document.body.ariaBusy = "true";
  taskQueue = taskQueue
    .then(task)
    .catch((error) => showToast(error.message, true))
    .finally(() => (document.body.ariaBusy = String(--session.pendingTaskCount > 0)));
  return taskQueue;
}

/** Enqueue `task` and render the page after it, even if it throws, unless it returns `SKIP_RENDER`. */
export function enqueueUpdate(task = () => {}) {
  return enqueueTask(async () => {
    let outcome;
    try {
      outcome = await task();
    } finally {
      if (outcome !== SKIP_RENDER) await session.renderPage();
    }
  });
}

/** Show the view `viewName` at the next rendering. Call this from a task. */
export function navigateTo(viewName) {
  history.pushState(null, "", `#${viewName}`);
  scrollTo(0, 0);
}

/**
 * Call an API route that records a change, push the change onto the undo stack, and return the response.
 * @param {Function} formatMessage Receives the response and returns the toast message.
 * @param {Function} [onUndo] Moves the view's cursor back to the changed item.
 */
export async function submitChange(route, parameters, formatMessage, onUndo) {
  const response = await callApi(route, parameters);
  const message = formatMessage(response);
  session.undoStack.push({ step: response.step, message, onUndo, result: session.state.latest_result });
  showToast(message);
  return response;
}

// The step stays on the stack after a failure, unless a later change has made it impossible.
export async function undoLastChange() {
  const change = session.undoStack.at(-1);
  if (!change) return;
  try {
    await callApi("undo_step", { step: change.step });
  } catch (error) {
    if (error.details?.is_conflict && !error.details.is_result_expired) session.undoStack.pop();
    throw error;
  }
  session.undoStack.pop();
  change.onUndo?.();
  const wasLearned = change.result !== session.state.result && change.result !== session.state.latest_result;
  showToast(`Undone: ${change.message}${wasLearned ? ". Retrain to undo its effect on the model." : ""}`);
}
