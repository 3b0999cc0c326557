// Confidence view: the threshold slider and a preview of its effect.
import {
  createCaption,
  createElement,
  createMetricTile,
  flattenChildren,
  formatCount,
  formatNumber,
  formatPercent,
} from "./dom.js";
import { renderCellSummary } from "./entries.js";
import { callApi, enqueueTask, enqueueUpdate, submitChange } from "./session.js";

const AXIS_TICKS = [0, 0.25, 0.5, 0.75, 1];
const CLEANING_TEXT = {
  description:
    "holo repairs a cell if its confidence reaches this threshold, and otherwise only flags it. " +
    "Your decisions take precedence.",
  metricLabels: ["cells repaired", "flagged, unchanged", "repairs expected to be wrong"],
  noun: "cell",
};
const MATCHING_TEXT = {
  description:
    "Two rows match if their probability reaches this threshold. " +
    "Retrain to apply it; clustering may then override single pairs.",
  metricLabels: ["pairs reach the threshold", "pairs below it", "matches expected to be wrong"],
  noun: "pair",
};
const FIXED_THRESHOLD_TEXT =
  "This result's --method chooses its repairs jointly, so its threshold cannot be changed here.";

let draftThreshold = null; // the slider's position until it is saved

const formatThreshold = (threshold) => `${Number((100 * threshold).toFixed(4))}%`;

// In each bin, `acted` of the `count` items are repaired or matched.
function renderHistogram(bins, threshold, noun) {
  const renderBar = ({ start, end, count, acted, height }) =>
    createElement(
      "div",
      {
        style: { height: `${height * 100}%` },
        title: `${formatPercent(start)} to ${formatPercent(end)}: ${formatCount(count, noun)}`,
      },
      count > 0 && [
        createElement("small", {}, formatNumber(count)),
        createElement("i", { style: { height: `${(100 * acted) / count}%` } }),
      ],
    );
  const thresholdLine = threshold && createElement("hr", { style: { left: `${threshold * 100}%` } });
  const tickLabels = AXIS_TICKS.map((fraction) => createElement("span", {}, formatPercent(fraction)));
  return createElement(
    "div.card",
    {},
    createElement("h3", {}, `Undecided ${noun}s by confidence `, createCaption("(heights are square roots)")),
    createElement("div.spread", {}, bins.map(renderBar), thresholdLine),
    createElement("div.axis", {}, tickLabels),
  );
}

function renderCellList(title, cells) {
  const renderCell = (cell) => createElement("div.entry", {}, renderCellSummary(cell, cell.column));
  return (
    cells?.length > 0 && [
      createElement("h3", {}, title),
      createElement("div.card.flush", {}, cells.map(renderCell)),
    ]
  );
}

// `effect` is the response of api/preview_threshold for `threshold`.
function renderThresholdEffect(effect, threshold, { metricLabels, noun }) {
  const metrics = [formatNumber(effect.acted), formatNumber(effect.left), effect.expected_wrong.toFixed(1)];
  const tiles = metrics.map((metric, index) => createMetricTile(metric, metricLabels[index]));
  return flattenChildren([
    createElement("div.tiles", {}, tiles),
    renderHistogram(effect.spread, threshold, noun),
    renderCellList("Repairs with the lowest confidence", effect.above),
    renderCellList("Unapplied suggestions with the highest confidence", effect.below),
  ]);
}

// A null `threshold` disables automatic repairs.
function saveThreshold(threshold) {
  const formatMessage = () =>
    threshold ? `Set the threshold to ${formatThreshold(threshold)}` : "Only accepted repairs are made";
  return enqueueUpdate(() =>
    submitChange("set_threshold", { threshold }, formatMessage).finally(() => {
      if (draftThreshold === threshold) draftThreshold = null;
    }),
  );
}

export const confidenceView = {
  title: "Confidence",
  isLive: true,
  async renderContent({ command, threshold, last_threshold: lastThreshold }) {
    const isCleaning = ["clean", "score"].includes(command);
    const viewText = isCleaning ? CLEANING_TEXT : MATCHING_TEXT;
    const effect = await callApi("preview_threshold", { threshold });
    const effectPanel = createElement("div", {}, renderThresholdEffect(effect, threshold, viewText));
    const sliderLabel = createElement(
      "b.threshold-value",
      {},
      threshold ? formatThreshold(draftThreshold ?? threshold) : "off",
    );
    const previewThreshold = (newThreshold) =>
      enqueueTask(async () => {
        if (newThreshold !== slider.valueAsNumber) return; // superseded by a later input event
        const newEffect = await callApi("preview_threshold", { threshold: newThreshold });
        effectPanel.replaceChildren(...renderThresholdEffect(newEffect, newThreshold, viewText));
      });
    const slider = createElement("input", {
      type: "range",
      id: "threshold",
      ariaLabel: "Threshold",
      min: Math.ceil(effect.lowest * 100) / 100,
      max: 1,
      step: 0.005,
      value: draftThreshold ?? lastThreshold,
      disabled: !threshold || !effect.movable,
      oninput: () => {
        draftThreshold = slider.valueAsNumber;
        sliderLabel.textContent = formatThreshold(draftThreshold);
        previewThreshold(slider.valueAsNumber);
      },
      onchange: () => saveThreshold(slider.valueAsNumber),
    });
    const manualCheckbox = createElement("input", {
      type: "checkbox",
      id: "manual",
      checked: !threshold,
      onchange: () => saveThreshold(threshold ? null : lastThreshold),
    });
    return [
      createElement("h2", {}, "Confidence"),
      createElement("p.faint", {}, viewText.description),
      createElement(
        "div.card",
        {},
        createElement("div.tools", {}, sliderLabel, slider),
        !effect.movable && createElement("p", {}, createCaption(FIXED_THRESHOLD_TEXT)),
        isCleaning &&
          createElement("label", {}, manualCheckbox, " Change only the cells that I accept or edit"),
      ),
      effectPanel,
    ];
  },
};
