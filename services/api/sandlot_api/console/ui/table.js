// Tables, and lists that come a page at a time. Rows have keys, so a refresh keeps the focus and
// the selection.

import { call } from "../api/client.js";
import { useQuery } from "../api/queries.js";
import { html } from "../lib/preact.js";
import { linkHere, route } from "../lib/route.js";
import { Empty, Loading } from "./basics.js";

const PAGE_SIZE = 50;

// A column has a `title`, a function `cell`, and may have a `width` and a `look`. One that is false
// is left out. On a phone a row wraps: a cell then shows its title unless it is `bare`, comes
// `last`, or is only for a `desktop`.
export function Table({ label, columns, rows, keyOf = (row) => row.id, empty }) {
  if (!rows.length) return html`<${Empty}>${empty}<//>`;
  const shown = columns.filter(Boolean);
  const heading = ({ title, width, look }) =>
    html`<th class=${look} style=${{ width }}><span>${title}</span></th>`;
  const cells = (row) =>
    shown.map(
      ({ title, cell, look }) => html`<td class=${look} data-title=${title}>${cell(row)}</td>`,
    );
  return html`
    <table aria-label=${label}>
      <thead><tr>${shown.map(heading)}</tr></thead>
      <tbody>${rows.map((row) => html`<tr key=${keyOf(row)}>${cells(row)}</tr>`)}</tbody>
    </table>
  `;
}

// The page's cursor is the parameter `place` of the address.
export function Pager({ next, place = "cursor" }) {
  const isFirst = !route.get().query[place];
  if (isFirst && !next) return null;
  return html`
    <nav class="pager" aria-label="Pages">
      ${!isFirst && html`<a class="button" href=${linkHere({ [place]: null })}>First page</a>`}
      ${next && html`<a class="button" href=${linkHere({ [place]: next })}>Next page</a>`}
    </nav>
  `;
}

// One of the API's lists, kept up to date.
export function LiveTable({ path, filter, place = "cursor", ...table }) {
  const query = { ...filter, limit: PAGE_SIZE, cursor: route.use().query[place] };
  const { data, previous, error } = useQuery(
    (signal) => call(path, { query, signal }),
    [path, query],
    { everyMs: 2000 },
  );
  const page = data ?? previous;
  return html`
    <div class="card" aria-busy=${!data && !error}>
      ${page ? html`<${Table} rows=${page.items} ...${table} />` : html`<${Loading} error=${error} />`}
    </div>
    <${Pager} next=${page?.next_cursor} place=${place} />
  `;
}
