// Cursors that refer to an item by its key, never by its position, which any decision or run can change.
import { createPagination } from "./controls.js";
import { clampIndex } from "./dom.js";
import { SKIP_RENDER } from "./session.js";

/** The selected item of a paginated list. An item has a `key` and an `element`. */
export class ListCursor {
  offset = 0; // of the page to request
  #page = null;
  #items = [];
  #index = 0;
  #requestedKey;

  get current() {
    return this.#items[this.#index];
  }

  /** The bindings that move the cursor. */
  get keyBindings() {
    const [moveDown, moveUp] = [() => this.move(1), () => this.move(-1)];
    return { j: moveDown, k: moveUp, ArrowDown: moveDown, ArrowUp: moveUp };
  }

  /** Replace the items. If the current one is gone, select the first of its successors that remains. */
  setItems(items, page = null) {
    const indices = new Map(items.map(({ key }, index) => [key, index]));
    const keys = [this.#requestedKey, ...this.#items.slice(this.#index).map(({ key }) => key)];
    this.#index = indices.get(keys.find((key) => indices.has(key))) ?? clampIndex(this.#index, items.length);
    [this.#items, this.#page, this.#requestedKey] = [items, page, undefined];
    this.offset = page?.offset ?? 0;
    this.current?.element.classList.add("current");
  }

  /** Select the item with `key` at the next rendering, if it is listed then. */
  requestKey(key) {
    this.#requestedKey = key;
  }

  /** Select the displayed item with `key`. */
  selectKey(key) {
    const index = this.#items.findIndex((item) => item.key === key);
    return this.#selectIndex(index < 0 ? this.#index : index);
  }

  /** Request the page at `offset`, with the cursor at `index`. */
  goToPage(offset, index = 0) {
    [this.offset, this.#index, this.#items] = [offset, index, []];
  }

  /** Move by `direction`, which is 1 or -1. Return `SKIP_RENDER` unless that requests another page. */
  move(direction) {
    const index = this.#index + direction;
    const offset = this.#page && this.#page.offset + direction * this.#page.size;
    if (!(index in this.#items) && this.#page && offset >= 0 && offset < this.#page.count) {
      return this.goToPage(offset, direction > 0 ? 0 : Infinity);
    }
    return this.#selectIndex(clampIndex(index, this.#items.length));
  }

  createPagination(noun) {
    return createPagination(this.#page, noun, (offset) => this.goToPage(offset));
  }

  #selectIndex(index) {
    this.current?.element.classList.remove("current");
    this.#index = index;
    this.current?.element.classList.add("current");
    this.current?.element.scrollIntoView({ block: "nearest", inline: "nearest" });
    return SKIP_RENDER;
  }
}

/** The displayed item of a queue, and the history of those displayed before it. A key is JSON data. */
export class QueueCursor {
  #keys = [];
  #index = 0; // equals `#keys.length` while the server has yet to choose the next item

  /** The request parameters: the item to display or, if there is none, the one that precedes it. */
  get parameters() {
    return { current: this.#keys[this.#index] ?? null, previous: this.#keys.at(-1) ?? null };
  }

  get hasPrevious() {
    return this.#index > 0;
  }

  /** Record the key that the server returned, which is null if no item is pending. */
  setCurrent(key) {
    if (key === null || this.#index < this.#keys.length) return;
    if (String(key) === String(this.#keys.at(-1))) this.#index--;
    else this.#keys.push(key);
  }

  /** Display `key`, at its last position in the history if it has one. */
  selectKey(key) {
    const index = this.#keys.findLastIndex((otherKey) => String(otherKey) === String(key));
    this.#index = index < 0 ? this.#keys.push(key) - 1 : index;
  }

  /** Move by `direction`, which is 1 or -1. */
  move(direction) {
    this.#index = clampIndex(this.#index + direction, this.#keys.length + 1);
  }
}
