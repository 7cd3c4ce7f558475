import { renderPaginatedTable } from "./paginated-table.js";

const PAGE_SIZE = 25;

/** A paginated table of items that are already loaded. `buildRow(item)` returns a row's cells. */
export function renderArrayTable(label, columns, items, buildRow, emptyMessage) {
  const fetchPage = (offset = 0) => ({
    rows: items.slice(offset, offset + PAGE_SIZE).map(buildRow),
    next: offset + PAGE_SIZE < items.length && offset + PAGE_SIZE,
  });
  return renderPaginatedTable(label, columns, fetchPage, emptyMessage);
}
