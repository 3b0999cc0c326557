// The profile of a column. The server computes it in the background, so it is filled in after rendering,
// into a panel of constant height.
import {
  createCaption,
  createElement,
  flattenChildren,
  formatCount,
  formatNumber,
  renderValue,
} from "./dom.js";
import { callApi } from "./session.js";

const RETRY_INTERVAL_MS = 200;
const profiles = new Map(); // by column name

function renderCounts(title, counts) {
  const chips = counts.map(([text, count]) =>
    createElement("span.chip", {}, renderValue(text), createCaption(formatNumber(count))),
  );
  return chips.length > 0 && createElement("span.chips", {}, createCaption(title), chips);
}

function renderFacts(profile) {
  const counts = [
    formatCount(profile.cell_count, "cell"),
    `${formatNumber(profile.distinct_count)} distinct`,
    `${formatNumber(profile.blank_count)} blank`,
  ];
  return flattenChildren([
    createElement("span", {}, createElement("b", {}, profile.type), ` · ${counts.join(" · ")} in the input`),
    renderCounts("Formats", profile.formats),
    renderCounts("Units", profile.units),
    renderCounts("Placeholders", profile.placeholders),
  ]);
}

async function fillPanel(panel, column) {
  if (!panel.isConnected) return;
  try {
    const { profile } = await callApi("get_profile", { column });
    if (!profile) return setTimeout(fillPanel, RETRY_INTERVAL_MS, panel, column);
    profiles.set(column, profile);
    panel.replaceChildren(...renderFacts(profile));
  } catch (error) {
    panel.replaceChildren(createCaption(error.message));
  }
}

export function renderProfile(column) {
  const profile = profiles.get(column);
  const panel = createElement(
    "div.card.profile",
    {},
    profile ? renderFacts(profile) : createCaption("Profiling…"),
  );
  if (!profile) setTimeout(fillPanel, 0, panel, column);
  return panel;
}
