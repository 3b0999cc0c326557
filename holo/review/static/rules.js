// Rules view: enables, disables, adds and deletes rules.
import { createCommandInput, createTaskButton } from "./controls.js";
import { createButton, createCaption, createElement, createEmptyState, createTag } from "./dom.js";
import { callApi, enqueueUpdate, submitChange } from "./session.js";

const addRule = (text) => submitChange("add_rule", { text }, () => `Added: ${text}`);
const deleteRule = (text) => submitChange("delete_rule", { text }, () => `Deleted: ${text}`);

function renderRule({ text, standing: status, evidence, on: isEnabled, is_deletable: isDeletable }) {
  const formatMessage = () => `Switched ${isEnabled ? "off" : "on"}: ${text}`;
  const toggleRule = () => submitChange("switch_rule", { text, on: !isEnabled }, formatMessage);
  const onchange = () => enqueueUpdate(toggleRule);
  const checkbox = createElement("input", {
    type: "checkbox",
    id: `rule ${text}`,
    checked: isEnabled,
    onchange,
  });
  return createElement(
    "div.rule",
    {},
    createElement("label", {}, checkbox, createElement("code", {}, text)),
    createTag(status),
    createElement("span.align-end", {}, createCaption(evidence)),
    isDeletable && createTaskButton("", "Delete", "", () => deleteRule(text)),
  );
}

export const rulesView = {
  title: "Rules",
  async renderContent() {
    const { rules } = await callApi("list_rules");
    const properties = { id: "new-rule", ariaLabel: "A new rule", placeholder: "zip -> city" };
    const ruleInput = createCommandInput(properties, addRule);
    const addButton = createButton(".large", "Add rule", "", ruleInput.submit);
    return [
      createElement("h2", {}, "Rules"),
      createElement(
        "p.faint",
        {},
        "holo assumes that a given rule holds, and uses a learned rule as evidence. " +
          "Changes take effect when you retrain.",
      ),
      rules.length
        ? createElement("div.card.flush", {}, rules.map(renderRule))
        : createEmptyState("No rule was given, and none was learned."),
      createElement("div.tools", {}, ruleInput, addButton),
    ];
  },
};
