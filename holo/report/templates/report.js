// Filters and truncates long lists. Without JavaScript, every entry is visible.
for (const list of document.querySelectorAll("[data-list]")) {
  const entries = [...list.querySelectorAll("[data-entry]")];
  const searchInput = list.querySelector("input");
  const columnSelect = list.querySelector("select"); // null if the list has no column filter
  const moreButton = list.querySelector(".more");
  const entryTexts = entries.map((entry) => entry.textContent.toLowerCase());
  let maxVisibleCount = Number(list.dataset.list);

  const updateVisibility = () => {
    const query = searchInput.value.toLowerCase();
    const column = columnSelect?.value;
    const matches = entries.filter(
      (entry, index) => entryTexts[index].includes(query) && (!column || entry.dataset.entry === column),
    );
    const matchingEntries = new Set(matches);
    for (const entry of entries) entry.hidden = !matchingEntries.has(entry);
    // Truncation applies only on screen, so that printing includes every match.
    matches.forEach((entry, index) => entry.classList.toggle("truncated", index >= maxVisibleCount));
    moreButton.hidden = matches.length > 0 && matches.length <= maxVisibleCount;
    moreButton.disabled = !matches.length;
    moreButton.textContent = matches.length
      ? `Show ${matches.length - maxVisibleCount} more`
      : "Nothing listed here matches";
  };
  list.querySelector(".tools").hidden = entries.length <= maxVisibleCount;
  list.addEventListener("input", updateVisibility);
  moreButton.addEventListener("click", () => {
    maxVisibleCount = Infinity;
    updateVisibility();
  });
  updateVisibility();
}

// Scroll to fragment links by script: in a notebook's iframe, they resolve against the notebook's URL.
document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (link) {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  }
});
