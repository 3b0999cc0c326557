// A table that shows the records of a cluster or of a row's candidates, one below the other.
import { createElement, renderValue } from "./dom.js";

const MAX_WORD_WIDTH_CH = 16;
const MAX_COLUMN_WIDTH_CH = 44;
const CELL_PADDING_CH = 3;

// Drop the empty fields, put the most often filled first, and give each a `width` for its typical text.
function layOutFields(fields) {
  const measureField = (field) => {
    const texts = field.texts.map((segments) => segments.map(([text]) => text).join(""));
    const filledCount = texts.filter(Boolean).length;
    const wordLengths = texts.flatMap((text) => text.split(" ").map((word) => word.length));
    const minWidth = Math.min(Math.max(...wordLengths), MAX_WORD_WIDTH_CH);
    const width = Math.min(Math.max(minWidth, texts.join("").length / texts.length), MAX_COLUMN_WIDTH_CH);
    return { ...field, filledCount, width: Math.ceil(width) + CELL_PADDING_CH };
  };
  return fields
    .map(measureField)
    .filter(({ filledCount }) => filledCount)
    .sort((left, right) => right.filledCount - left.filledCount);
}

/**
 * Render the table, and return its `element` and its `rowElements`.
 * @param {Array} fields Each has a `name`, and `texts` with the segments of each record.
 * @param {Array} headings The headings of the leading columns.
 * @param {Array} leadingCells For each record to render, the contents of its leading columns.
 * @param {number} startIndex The index in `texts` of the first record to render.
 */
export function renderRecords(id, fields, headings, leadingCells, startIndex = 0) {
  const visibleFields = layOutFields(fields);
  const renderFieldHeading = ({ name, width }) =>
    createElement("th", { style: { minWidth: `${width}ch`, width: `${width}ch` } }, name);
  const rowElements = leadingCells.map((cells, index) =>
    createElement(
      "tr",
      {},
      cells.map((content) => createElement("td.leading", {}, content)),
      visibleFields.map(({ name, texts }) =>
        createElement("td", { dataset: { name } }, renderValue(texts[startIndex + index])),
      ),
    ),
  );
  const headingCells = [
    headings.map((heading) => createElement("th", {}, heading)),
    visibleFields.map(renderFieldHeading),
  ];
  const table = createElement(
    "table.records",
    {},
    createElement("thead", {}, createElement("tr", {}, headingCells)),
    createElement("tbody", {}, rowElements),
  );
  return { element: createElement("div.card.flush.grid", { id }, table), rowElements };
}
