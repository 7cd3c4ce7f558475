import { h } from "../dom.js";
import { renderForm } from "./async-state.js";
import { renderEmptyState, renderRow, renderTable } from "./elements.js";

/** Table that appends one page at a time. `fetchPage(cursor)` resolves to {rows, next}. */
export async function renderPaginatedTable(label, columns, fetchPage, emptyMessage) {
  let { rows, next } = await fetchPage();
  if (!rows.length) return renderEmptyState(emptyMessage);
  const table = renderTable(label, columns, rows);
  const showMoreForm = renderForm(
    async () => {
      ({ rows, next } = await fetchPage(next));
      table.querySelector("tbody").append(...rows.map((cells) => renderRow(columns, cells)));
      if (!next) {
        table.focus({ preventScroll: true });
        showMoreForm.remove();
      }
    },
    h("button", "Show more"),
  );
  return [table, next && showMoreForm];
}
