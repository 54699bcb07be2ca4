for (const button of document.querySelectorAll(".enlarge")) {
  button.addEventListener("click", () => {
    button.parentElement.classList.toggle("large");
    button.parentElement.scrollIntoView({block: "nearest"});
  });
}

// The parts of a wide table are sorted together. Cells without a number come last.
for (const container of document.querySelectorAll(".sortable")) {
  const headings = [...container.querySelectorAll("th")], compareText = new Intl.Collator(undefined, {numeric: true}).compare;
  const parseNumber = text => parseFloat(text.replaceAll(",", "").replace("\u2212", "-"));
  const compareNumbers = (a, b) => parseNumber(a) - parseNumber(b);
  for (const heading of headings) {
    heading.addEventListener("click", () => {
      const isText = heading.cellIndex === 0, sign = heading.ariaSort === "ascending" ? -1 : 1;
      const values = [...heading.closest("table").tBodies[0].rows].map(row => row.cells[heading.cellIndex].textContent);
      const isMissing = index => !isText && isNaN(parseNumber(values[index]));
      const order = [...values.keys()].sort((a, b) => isMissing(a) - isMissing(b) || sign * (isText ? compareText : compareNumbers)(values[a], values[b]));
      for (const body of container.querySelectorAll("tbody")) body.replaceChildren(...order.map(index => body.rows[index]));
      for (const other of headings) other.ariaSort = other !== heading ? null : sign > 0 ? "ascending" : "descending";
    });
  }
}
