// Entry point: selects a view by URL hash, renders it, polls the server and dispatches keyboard shortcuts.
//
// A view has a `title` and an async `renderContent(state)` that returns an array of children. It may also
// have `getBadgeCount(state)` for its navigation link, and `keyBindings`, which maps keys to tasks.
//
// Only the user's own actions render a view. A change by another tab or by a run updates the header, which
// offers to load it. The exception is a view whose `isLive` is true, because it shows nothing to decide.
import { candidatesView } from "./candidates.js";
import { clustersView } from "./clusters.js";
import { columnsView } from "./columns.js";
import { confidenceView } from "./confidence.js";
import { enqueueInput } from "./dialogs.js";
import { createElement, createTag, flattenChildren, formatNumber, getById } from "./dom.js";
import { exportView } from "./export.js";
import { renderHeader, setErrorBanner } from "./header.js";
import { pairViews } from "./pairs.js";
import { questionsView } from "./questions.js";
import { repairsView } from "./repairs.js";
import { rulesView } from "./rules.js";
import { renderNotes, runView } from "./run.js";
import {
  callApi,
  enqueueUpdate,
  followLatestResult,
  navigateTo,
  session,
  SKIP_RENDER,
  undoLastChange,
} from "./session.js";
import { tableView } from "./table.js";

const POLL_INTERVAL_MS = 1000;
const COMMON_VIEWS = { confidence: confidenceView, run: runView, export: exportView };
const { questions: pairQuestionsView, ...pairListViews } = pairViews;
const VIEWS_BY_COMMAND = {
  clean: {
    repairs: repairsView,
    columns: columnsView,
    questions: questionsView,
    table: tableView,
    rules: rulesView,
    ...COMMON_VIEWS,
  },
  score: { repairs: repairsView, columns: columnsView, table: tableView, ...COMMON_VIEWS },
  dedupe: { questions: pairQuestionsView, clusters: clustersView, ...pairListViews, ...COMMON_VIEWS },
  link: { questions: pairQuestionsView, candidates: candidatesView, ...pairListViews, ...COMMON_VIEWS },
};
const GLOBAL_KEY_BINDINGS = {
  u: undoLastChange,
  l: followLatestResult,
  "[": () => selectAdjacentView(-1),
  "]": () => selectAdjacentView(1),
};
const INPUT_IDS_BY_KEY = { "/": "search", g: "go-to-row" };
const NAVIGATION_KEYS = new Set(["j", "k", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"]);
const TEXT_CONTROLS = "textarea, select, input:not([type=checkbox], [type=range])";
let renderedView = null;

function selectAdjacentView(direction) {
  const views = Object.entries(VIEWS_BY_COMMAND[session.state.command]);
  const index = views.findIndex(([, view]) => view === renderedView);
  navigateTo(views.at((index + direction) % views.length)[0]);
  followLatestResult();
}

function renderViewLink([viewName, view]) {
  const badgeCount = view.getBadgeCount?.(session.state);
  const badge = badgeCount > 0 && createTag(formatNumber(badgeCount), "");
  const ariaCurrent = view === renderedView ? "page" : null;
  return createElement("a", { href: `#${viewName}`, ariaCurrent }, view.title, badge);
}

// Return null if the request fails.
async function fetchState() {
  try {
    return await callApi("get_state");
  } catch (error) {
    if (error.details?.is_result_expired) return fetchState();
    setErrorBanner(error.message);
    return null;
  }
}

// Replace the view's content, and restore the focus, the text selection and the grid's scroll position.
function replaceContent(content) {
  const { id: focusedId, selectionStart, selectionEnd } = document.activeElement;
  const { id: gridId, scrollLeft, scrollTop } = document.querySelector("#view .grid") ?? {};
  getById("view").replaceChildren(...flattenChildren(content));
  getById(gridId)?.scrollTo(scrollLeft, scrollTop);
  document.querySelector("#view .current")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  const focusTarget = focusedId && getById(focusedId);
  if (focusTarget && focusTarget !== document.activeElement) {
    focusTarget.focus();
    if (typeof selectionStart === "number") focusTarget.setSelectionRange(selectionStart, selectionEnd);
  }
}

session.renderPage = async () => {
  const state = await fetchState();
  if (!state) return;
  Object.assign(session, { state, pinnedResult: state.result });
  const views = VIEWS_BY_COMMAND[state.command];
  const viewName = location.hash.slice(1);
  renderedView = Object.hasOwn(views, viewName) ? views[viewName] : Object.values(views)[0];
  const content = await renderedView
    .renderContent(state)
    .catch((error) => [createElement("p.note.error", {}, error.message)]);
  renderHeader(state, false);
  getById("views").replaceChildren(...Object.entries(views).map(renderViewLink));
  getById("views").scrollLeft = document.querySelector("nav [aria-current]").offsetLeft - innerWidth / 3;
  replaceContent([renderedView !== runView && renderNotes(state), content]);
};

async function pollState() {
  const state = await fetchState();
  // A response that was overtaken by a rendering is outdated.
  if (state && !(state.revision < session.state?.revision)) {
    const isIdle = !session.pendingTaskCount && !document.querySelector("#view :active");
    const isOutdated = isIdle && state.revision !== session.state?.revision;
    const isLive = renderedView?.isLive ?? !renderedView;
    renderHeader(state, isOutdated && !isLive);
    if (isIdle && isLive && (isOutdated || state.result !== state.latest_result)) {
      await enqueueUpdate(followLatestResult);
    }
  }
  setTimeout(pollState, POLL_INTERVAL_MS);
}

const findKeyBinding = (key) => GLOBAL_KEY_BINDINGS[key] ?? renderedView.keyBindings?.[key];

document.addEventListener("keydown", (event) => {
  const { target } = event;
  if (!renderedView || event.defaultPrevented || event.isComposing || target.closest("dialog")) return;
  if (target.matches(TEXT_CONTROLS)) {
    if (event.key === "Escape") target.blur();
    return;
  }
  let key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.ctrlKey || event.metaKey) key = key === "z" && !event.shiftKey ? "u" : null;
  if (!key || event.altKey || (["Enter", " "].includes(key) && target.matches("button, a, input"))) return;
  const input = getById(INPUT_IDS_BY_KEY[key]);
  if (input || findKeyBinding(key)) event.preventDefault();
  if (input) input.focus();
  // Only navigation keys auto-repeat. Any other key would decide items that the user has not seen.
  else if (!event.repeat || NAVIGATION_KEYS.has(key)) {
    enqueueInput(() => {
      // A key that was queued while a text box got the focus was typed as text, not as a shortcut.
      const task = !document.activeElement.matches(TEXT_CONTROLS) && findKeyBinding(key);
      return task ? task() : SKIP_RENDER;
    });
  }
});

// Blur a header button after a mouse click. Otherwise Enter would activate it again.
document.querySelector("header").onclick = (event) => {
  if (event.detail && document.activeElement.closest("header")) document.activeElement.blur();
};
getById("undo").onclick = () => enqueueUpdate(undoLastChange);
getById("load").onclick = () => enqueueUpdate(followLatestResult);
getById("retrain").onclick = () => enqueueUpdate(() => callApi("start_training"));
getById("stop").onclick = () => enqueueUpdate(() => callApi("stop_training"));
addEventListener("hashchange", () =>
  enqueueUpdate(() => {
    followLatestResult();
    scrollTo(0, 0);
  }),
);
pollState();
