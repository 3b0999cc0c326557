// Modal dialogs. A dialog saves its input before it closes, so that a failed request loses nothing.
import { createButton, createElement, createTextarea, isSubmitKey } from "./dom.js";
import { enqueueUpdate, session, SKIP_RENDER } from "./session.js";

let openedCount = 0; // dialogs opened since the page loaded

/** Enqueue the `task` of a key press or a click. Drop it if a dialog opens before it runs. */
export function enqueueInput(task) {
  if (document.querySelector("dialog[open]")) return;
  const initialCount = openedCount;
  enqueueUpdate(() => (openedCount === initialCount ? task() : SKIP_RENDER));
}

/**
 * Show a modal dialog, from a task. Escape closes it.
 * @param {Array} content The children below the title.
 * @param {Array} actions Buttons, each with a `label`, an async function `run` and an optional shortcut
 *   `key`. The first is the primary one. If `run` throws, the dialog stays open and shows the error.
 * @returns {Promise<boolean>} Whether an action succeeded.
 */
export async function showDialog(title, content, actions, cancelLabel = "Cancel") {
  openedCount++;
  const errorMessage = createElement("p.note.error", { role: "alert", hidden: true });
  let runningAction = null;
  let hasSucceeded = false;
  const runAction = async ({ run }) => {
    dialog.ariaBusy = "true";
    try {
      await run();
      hasSucceeded = true;
      dialog.close();
    } catch (error) {
      Object.assign(errorMessage, { textContent: error.message, hidden: false });
      if (error.details?.is_conflict) await session.renderPage();
    }
    dialog.ariaBusy = "false";
  };
  const startAction = (action) => (runningAction ??= runAction(action).finally(() => (runningAction = null)));
  const onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const isEnter = isSubmitKey(event) && !event.target.matches("button");
    const action = actions.find(({ key }) => (key === "Enter" ? isEnter : key === event.key.toUpperCase()));
    if (!action) return;
    event.preventDefault();
    if (!event.repeat) startAction(action);
  };
  const buttons = actions.map((action, index) =>
    createButton(index ? "" : ".primary", action.label, action.key, () => startAction(action)),
  );
  const cancelButton = createButton("", cancelLabel, "Esc", () => dialog.close());
  const dialog = createElement(
    "dialog",
    { onkeydown, tabIndex: -1 },
    createElement("h2", {}, title),
    content,
    createElement("div.tools", {}, errorMessage, buttons, cancelButton),
  );
  document.body.append(dialog);
  dialog.showModal();
  (dialog.querySelector("textarea, input") ?? dialog).focus();
  dialog.querySelector("textarea")?.select();
  await new Promise((resolve) => (dialog.onclose = resolve));
  dialog.remove();
  await runningAction;
  return hasSucceeded;
}

/**
 * Prompt for a text, and return whether it was saved.
 * @param {object} prompt The dialog's `title` and `description`, and the text box's `label` and `text`.
 * @param {Function} save Receives the entered text.
 */
export function promptForText({ title, description, label, text = "", buttonLabel = "Save" }, save) {
  const textarea = createTextarea(text, { ariaLabel: label });
  const action = { label: buttonLabel, key: "Enter", run: () => save(textarea.readText()) };
  return showDialog(title, [createElement("p.faint", {}, description), textarea], [action]);
}
