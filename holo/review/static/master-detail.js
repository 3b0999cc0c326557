// A view that lists items, and opens one at a time.
import { createTaskButton } from "./controls.js";
import { ListCursor } from "./cursors.js";
import { createElement, createEmptyState, renderShortcuts } from "./dom.js";
import { enqueueUpdate, SKIP_RENDER } from "./session.js";

/**
 * `definition` has these properties:
 * - `title`, `noun` (the singular name of an item) and `emptyMessage`;
 * - `fetchPage(offset)`, which returns a page with `items`, and `getKey(item)`;
 * - `renderToolbar()`, `renderEntry(item)` and `shortcuts` for the list;
 * - `renderDetail(key, navigationButtons)`, `detailKeyBindings` and `onOpen(key)` for the open item.
 */
export class MasterDetailView {
  cursor = new ListCursor();
  openKey = null;
  #definition;

  constructor(definition) {
    this.#definition = definition;
    this.title = definition.title;
  }

  get keyBindings() {
    if (this.openKey === null) {
      return { ...this.cursor.keyBindings, Enter: () => this.openItem(this.cursor.current?.key ?? null) };
    }
    return {
      Escape: () => this.openItem(null),
      ArrowLeft: () => this.openAdjacentItem(-1),
      ArrowRight: () => this.openAdjacentItem(1),
      ...this.#definition.detailKeyBindings,
    };
  }

  /** Open the item with `key`, or return to the list if `key` is null. */
  openItem(key) {
    this.openKey = key;
    if (key !== null) this.#definition.onOpen(key);
    scrollTo(0, 0);
  }

  /** Open the next or the previous item of the list. Past either end, return to the list. */
  async openAdjacentItem(direction) {
    const isListed = Boolean(this.cursor.current);
    const previousKey = this.cursor.current?.key;
    if (!isListed || this.cursor.move(direction) !== SKIP_RENDER) await this.#renderEntries();
    const key = this.cursor.current?.key ?? null;
    this.openItem(key === previousKey ? null : key);
  }

  async renderContent() {
    const { renderDetail, renderToolbar, shortcuts, emptyMessage, noun } = this.#definition;
    if (this.openKey !== null) return renderDetail(this.openKey, this.#createNavigationButtons());
    const entries = await this.#renderEntries();
    return [
      createElement("div.tools", {}, renderToolbar()),
      renderShortcuts([["J K", "move"], ["Enter", "open"], ...shortcuts]),
      entries.length ? createElement("div.card.flush", {}, entries) : createEmptyState(emptyMessage),
      this.cursor.createPagination(noun),
    ];
  }

  async #renderEntries() {
    const { fetchPage, getKey, renderEntry } = this.#definition;
    const page = await fetchPage(this.cursor.offset);
    const items = page.items.map((item) => {
      const key = getKey(item);
      const openClickedItem = () => {
        this.cursor.selectKey(key);
        this.openItem(key);
      };
      const onclick = () => getSelection().isCollapsed && enqueueUpdate(openClickedItem);
      return { key, element: createElement("div.entry.clickable", { onclick }, renderEntry(item)) };
    });
    this.cursor.setItems(items, page);
    return items.map(({ element }) => element);
  }

  #createNavigationButtons() {
    const createStepButton = (label, key, direction) =>
      createTaskButton("", label, key, () => this.openAdjacentItem(direction), { isRepeatable: true });
    return createElement(
      "span.align-end.buttons",
      {},
      createTaskButton("", "List", "Esc", () => this.openItem(null)),
      createStepButton("Previous", "←", -1),
      createStepButton("Next", "→", 1),
    );
  }
}
