// Dialogs that edit a cell value and apply the correction to other cells through an update rule.
import { promptForText, showDialog } from "./dialogs.js";
import { createCaption, createElement, formatCount, formatNumber, renderChange, renderValue } from "./dom.js";
import { callApi, session, submitChange } from "./session.js";

const MAX_PREVIEW_VALUE_LENGTH = 40;

/**
 * Prompt for a cell's correct value, and return whether it was saved.
 * @param {string} observedValue The cell's value in the input table.
 * @param {string} text The initial content of the textarea.
 * @param {Function} save Receives the entered value.
 */
export function promptForValue(title, observedValue, text, save) {
  const description = ["The table had ", renderValue(observedValue)];
  return promptForText({ title, description, label: "The right value", text }, save);
}

/**
 * Show the update rules that generalize a cell's saved correction, if any, and apply the selected one.
 * @param {number} row The cell's row index.
 * @param {string} column The cell's column name.
 */
export async function promptForUpdateRule(row, column) {
  const { value, updates: rules } = await callApi("list_update_rules", { row, column });
  if (!rules.length) return;
  await session.renderPage();
  const previewPanel = createElement("div.card.flush.scroll");
  let selectedRule;
  const selectRule = (rule) => {
    selectedRule = rule;
    previewPanel.replaceChildren(renderRulePreview(column, rule));
  };
  selectRule(rules[0]);
  const ruleOptions = rules.map((rule, index) => {
    const onchange = () => selectRule(rule);
    const evidence = createCaption(formatRuleEvidence(rule));
    return createElement(
      "label.offer",
      {},
      createElement("input", { type: "radio", name: "update", checked: index === 0, onchange }),
      createElement("span", {}, renderRuleStatement(column, value, rule), createElement("br"), evidence),
    );
  });
  const applyRule = () => {
    const conditions = selectedRule.conditions.map(([name]) => name);
    const parameters = { row, column, value, conditions, count: selectedRule.count };
    const formatMessage = ({ cells }) => `Set ${column} in ${formatCount(cells, "more cell")}`;
    return submitChange("apply_update", parameters, formatMessage);
  };
  const description =
    "These rules explain your correction. Each cell that one changes counts as checked by you.";
  await showDialog(
    "Saved. Does it hold for more cells?",
    [createElement("p.faint", {}, description), ruleOptions, previewPanel],
    [{ label: "Yes, apply it", key: "Y", run: applyRule }],
    "No, leave the others",
  );
}

// For example, "Set city = Chicago where zip = 60608: 14 cells".
function renderRuleStatement(column, value, { conditions, count }) {
  const renderEquality = (name, text) => [createElement("b", {}, name), " = ", renderValue(text)];
  const whereClause = conditions.map(([name, text], index) => [
    index ? " and " : " where ",
    renderEquality(name, text),
  ]);
  const cellCount = createElement("b", {}, formatCount(count, "cell"));
  return ["Set ", renderEquality(column, value), whereClause, ": ", cellCount];
}

// Of the other rows that meet the conditions, `agreeing` have the new value and `count` do not.
function formatRuleEvidence({ plausibility, agreeing, count }) {
  const rating = plausibility >= 0.7 ? "Likely" : plausibility >= 0.4 ? "Possible" : "Only a guess";
  const matchingRows = formatCount(agreeing + count, "other such row");
  const agreeingRows = `${agreeing ? formatNumber(agreeing) : "none"} ${agreeing > 1 ? "have" : "has"}`;
  return `${rating}. Of ${matchingRows}, ${agreeingRows} this value already.`;
}

// A table of the first rows that the rule changes: `column`, then the condition columns, then the rest.
function renderRulePreview(column, { names, rows, changes, count, conditions }) {
  const isConditionColumn = (index) => conditions.some(([name]) => name === names[index]);
  const contextIndices = names
    .map((_, index) => index)
    .filter((index) => names[index] !== column)
    .sort((left, right) => isConditionColumn(right) - isConditionColumn(left));
  const renderRow = ({ row, texts }, previewIndex) =>
    createElement(
      "tr",
      {},
      createElement("td.faint", {}, row),
      createElement("td", {}, renderChange(...changes[previewIndex])),
      contextIndices.map((index) => createElement("td", {}, texts[index].slice(0, MAX_PREVIEW_VALUE_LENGTH))),
    );
  const headers = ["row", column, ...contextIndices.map((index) => names[index])];
  const headerCells = headers.map((name) => createElement("th", {}, name));
  const omittedCount = count - rows.length;
  const overflowCell =
    omittedCount > 0 && createElement("td.faint", { colSpan: 2 }, `and ${formatNumber(omittedCount)} more`);
  return createElement(
    "table.rows",
    {},
    createElement("thead", {}, createElement("tr", {}, headerCells)),
    createElement("tbody", {}, rows.map(renderRow), overflowCell && createElement("tr", {}, overflowCell)),
  );
}
