// Questions view: a form for labelling the rows selected by active learning, one row at a time.
import { bindDraft, createTaskButton, discardDraft } from "./controls.js";
import { QueueCursor } from "./cursors.js";
import {
  createButton,
  createCaption,
  createElement,
  createEmptyState,
  createTextarea,
  formatCount,
  isSubmitKey,
  renderValue,
} from "./dom.js";
import { promptForUpdateRule } from "./editing.js";
import { callApi, enqueueUpdate, followLatestResult, SKIP_RENDER, submitChange } from "./session.js";

const cursor = new QueueCursor();
let form = null; // the displayed `row` index and its editable `fields`

function selectNextQuestion() {
  cursor.move(1);
  followLatestResult();
}

const selectPreviousQuestion = () => cursor.move(-1);

// Save the form if it still shows `row`, so that a second Enter cannot confirm the next question.
async function confirmRow(row) {
  if (!form || form.row !== row) return SKIP_RENDER;
  const { fields } = form;
  const values = Object.fromEntries(fields.map(({ column, textarea }) => [column, textarea.readText()]));
  const editedFields = fields.filter(({ column, initialValue }) => values[column] !== initialValue);
  const savedTexts = fields.map(({ textarea }) => textarea.value);
  await submitChange(
    "correct_row",
    { row, values },
    () => `Confirmed row ${row}`,
    () => cursor.selectKey(row),
  );
  document.activeElement.blur();
  fields.forEach(({ textarea }, index) => discardDraft(textarea, savedTexts[index]));
  try {
    for (const { column } of editedFields) await promptForUpdateRule(row, column);
  } finally {
    selectNextQuestion();
  }
}

// Render `cell.reason` and a button that passes an alternative to `setValue`: the observed value if the
// cell is changed, and otherwise its suggestion. `cell` is undefined unless it is suspect or decided.
function renderFieldHint(cell, setValue) {
  if (!cell || cell.status === "kept") return null;
  const alternative = cell.changed ? cell.observed : cell.p_suggestion > 0 && cell.suggestion;
  const prefix = cell.changed ? "Back to " : "Use ";
  const button =
    alternative !== false &&
    createButton(".link", [prefix, renderValue(alternative)], "", () => setValue(alternative));
  return createElement("span.hint", {}, button, createCaption(button && cell.reason && " · ", cell.reason));
}

function handleFieldKeydown(event) {
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (isSubmitKey(event)) {
    const { row } = form;
    if (!event.repeat) enqueueUpdate(() => confirmRow(row));
  } else if (direction && !event.target.value.includes("\n")) {
    const fieldIndex = form.fields.findIndex(({ textarea }) => textarea === event.target);
    const nextTextarea = form.fields[fieldIndex + direction]?.textarea;
    nextTextarea?.focus();
    nextTextarea?.select();
  } else return;
  event.preventDefault();
}

// Also appends the field to `form.fields`, unless it is disabled.
function renderField(column, columnIndex, { row, texts, notes }, isEditable) {
  const cell = notes[columnIndex];
  const initialValue = texts[columnIndex];
  const disabled = !isEditable || cell?.status === "labelled";
  const textarea = createTextarea(initialValue, {
    id: `field-${row}-${columnIndex}`,
    disabled,
    extraClasses: ["open", "wrong"].includes(cell?.status) && "suspect",
    onkeydown: handleFieldKeydown,
  });
  if (!disabled) form.fields.push({ column, textarea: bindDraft(textarea), initialValue });
  const setValue = (value) => {
    textarea.value = value;
    textarea.dispatchEvent(new Event("input"));
    textarea.focus();
  };
  const label = createElement("label", { htmlFor: textarea.id }, column);
  return [label, textarea, !disabled && renderFieldHint(cell, setValue)];
}

// Focus the first suspect field or, if there is none, the first editable field.
function startEditing() {
  const textarea = document.querySelector("textarea.suspect") ?? form?.fields[0]?.textarea;
  textarea?.focus();
  textarea?.select();
  return SKIP_RENDER;
}

export const questionsView = {
  title: "Questions",
  getBadgeCount: (state) => state.questions,
  get isLive() {
    return !form;
  },
  keyBindings: {
    Enter: () => confirmRow(form?.row),
    e: startEditing,
    s: selectNextQuestion,
    ArrowRight: selectNextQuestion,
    ArrowLeft: selectPreviousQuestion,
  },
  async renderContent() {
    const question = await callApi("get_question", cursor.parameters);
    const [record] = question.rows;
    cursor.setCurrent(record?.row ?? null);
    form = record ? { row: record.row, fields: [] } : null;
    const backProperties = { isRepeatable: true, disabled: !cursor.hasPrevious };
    const backButton = createTaskButton(
      ".large.align-end",
      "Back",
      "←",
      selectPreviousQuestion,
      backProperties,
    );
    if (!record) {
      const message = "No question is left. Retrain to learn from your answers, and to get new ones.";
      return [createEmptyState(message), createElement("div.tools", {}, backButton)];
    }
    const instructions =
      `${formatCount(question.count, "question")} left. ` +
      "Correct what is wrong, then confirm: that labels every cell here as correct.";
    return [
      createElement("h2", {}, `Is row ${record.row} right?`),
      createElement("p.faint", {}, instructions),
      createElement(
        "div.card.fields",
        {},
        question.names.map((column, index) => renderField(column, index, record, question.editable[index])),
      ),
      createElement(
        "div.tools.action-bar",
        {},
        createTaskButton(".primary.large", "Confirm", "Enter", () => confirmRow(record.row)),
        createButton(".large", "Edit", "E", startEditing),
        backButton,
        createTaskButton(".large", "Skip", "S", selectNextQuestion, { isRepeatable: true }),
      ),
    ];
  },
};
