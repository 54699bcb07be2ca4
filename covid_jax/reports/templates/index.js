const table = document.getElementById("cases"), filter = document.getElementById("filter");
const headings = [...table.tHead.rows[0].cells], rows = [...table.tBodies[0].rows];
const searchTexts = new Map(rows.map(row => [row, row.textContent.toLowerCase()]));
const compareNaturally = new Intl.Collator(undefined, {numeric: true}).compare;

// Stored in the history entry, so that the Back button restores the sort order and the filter.
const state = history.state ?? {column: null, sign: 1, filter: ""};

function sortRows() {
  const compare = headings[state.column].classList.contains("text") ? compareNaturally : (a, b) => a - b;
  const keyed = rows.map(row => [row.cells[state.column].dataset.value, row]);
  keyed.sort(([a], [b]) => (a === "") - (b === "") || state.sign * compare(a, b));
  table.tBodies[0].replaceChildren();  // moving rows that are still in the page is far slower
  table.tBodies[0].append(...keyed.map(([, row]) => row));
  headings.forEach((heading, index) => heading.ariaSort = index !== state.column ? null : state.sign > 0 ? "ascending" : "descending");
}

// The query is any text of a row, or `column=value` for a manifest column. A matching manifest cell is shown.
function filterRows() {
  const query = state.filter.trim().toLowerCase(), status = document.getElementById("filter-status");
  for (const row of rows) {
    for (const field of row.querySelectorAll(".field")) {
      const column = field.dataset.column.toLowerCase(), value = field.textContent.toLowerCase();
      field.hidden = !query || !(value.includes(query) || `${column}=${value}` === query);
    }
    row.hidden = !searchTexts.get(row).includes(query) && !row.querySelector(".field:not([hidden])");
  }
  status.hidden = !query;
  status.textContent = `The filter \u201c${state.filter}\u201d shows ${rows.filter(row => !row.hidden).length} of ${rows.length} cases. The histograms are not filtered.`;
}

headings.forEach((heading, column) => heading.querySelector("button") && heading.addEventListener("click", () => {
  state.sign = state.column === column ? -state.sign : heading.classList.contains("text") ? 1 : -1;
  state.column = column;
  sortRows();
  history.replaceState(state, "");
}));
filter.addEventListener("input", () => {
  state.filter = filter.value;
  filterRows();
  history.replaceState(state, "");
});

filter.value = state.filter;
filterRows();
if (state.column !== null) sortRows();
