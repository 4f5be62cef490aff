// Sort, filter and search the table of responses. It only moves and hides rows, so their text stays text.
const table = document.getElementById("responses");
const rows = [...table.tBodies[0].rows];
const [search, source, reason, count] = ["search", "origin", "reason", "count"].map((id) => document.getElementById(id));
let isInUse = false;

function filter() {
  const sought = search.value.toLowerCase();
  for (const row of rows) {
    const isChosen = [source, reason].every((select) => !select.value || row.dataset[select.id] === select.value);
    row.hidden = !(isChosen && row.textContent.toLowerCase().includes(sought));
  }
  count.textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

function compare(first, second) {
  const difference = Number(first) - Number(second);
  return Number.isNaN(difference) ? first.localeCompare(second) : difference;
}

function sortBy(header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const text = (row) => row.cells[header.cellIndex].textContent;
  table.tBodies[0].append(...rows.sort((first, second) => sign * compare(text(first), text(second))));
}

for (const control of [search, source, reason]) control.addEventListener("input", filter);
for (const header of table.tHead.rows[0].cells) header.addEventListener("click", () => sortBy(header));
for (const kind of ["input", "click"]) document.addEventListener(kind, () => (isInUse = true));
if ("live" in document.body.dataset) setTimeout(() => isInUse || location.reload(), 60000);
filter();
