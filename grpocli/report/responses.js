// Sort, filter and search the responses. It only moves and hides rows, so their text stays text.
const table = document.getElementById("responses");
const questions = [...table.tBodies].map((body) => ({ body, heading: body.rows[0], rows: [...body.rows].slice(1) }));
const [search, source, reason, count] = ["search", "origin", "reason", "count"].map((id) => document.getElementById(id));
let isInUse = false;

function filter() {
  const sought = search.value.toLowerCase();
  for (const { body, heading, rows } of questions) {
    for (const row of rows) {
      const isChosen = [source, reason].every((select) => !select.value || row.dataset[select.id] === select.value);
      row.hidden = !(isChosen && (heading.textContent + row.textContent).toLowerCase().includes(sought));
    }
    body.hidden = rows.every((row) => row.hidden);
  }
  const rows = questions.flatMap((question) => question.rows);
  count.textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

function compare(first, second) {
  const difference = Number(first) - Number(second);
  return Number.isNaN(difference) ? first.localeCompare(second) : difference;
}

// Responses are sorted under their question, and the questions by their first response.
function sortBy(header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const text = (row) => row.cells[header.cellIndex].textContent;
  const order = (first, second) => sign * compare(text(first), text(second));
  for (const { body, rows } of questions) body.append(...rows.sort(order));
  table.append(...questions.sort((first, second) => order(first.rows[0], second.rows[0])).map(({ body }) => body));
}

for (const control of [search, source, reason]) control.addEventListener("input", filter);
for (const header of table.tHead.rows[0].cells) header.addEventListener("click", () => sortBy(header));
for (const kind of ["input", "click"]) document.addEventListener(kind, () => (isInUse = true));
if ("live" in document.body.dataset) setTimeout(() => isInUse || location.reload(), 60000);
filter();
