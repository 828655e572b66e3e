// What the tenant has used in a period, in all and in parts.

import { call } from "../api/client.js";
import { useQuery } from "../api/queries.js";
import { duration, moment, number } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { go, linkHere } from "../lib/route.js";
import { printable } from "../lib/text.js";
import { Callout, Choices, Loading, Page, SandboxLink } from "../ui/basics.js";
import { Pager, Table } from "../ui/table.js";

// A large tenant's report takes longer than any other read.
const REPORT_MS = 60_000;

const daysAgo = (days) => new Date(Date.now() - days * 86_400_000).toISOString();

function monthsAgo(months) {
  const now = new Date();
  return new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - months)).toISOString();
}

const PERIODS = {
  month: ["This month", () => ({})],
  last: ["Last month", () => ({ since: monthsAgo(1), until: monthsAgo(0) })],
  week: ["7 days", () => ({ since: daysAgo(7) })],
  day: ["24 hours", () => ({ since: daysAgo(1) })],
};

const hours = (seconds) => (seconds < 3600 ? duration(seconds) : `${number(seconds / 3600)} h`);
const gibHours = (seconds) => `${number(seconds / 3600, 3)} GiB·h`;
const FIGURES = [
  { title: "CPU used", cell: (usage) => hours(usage.cpu_seconds) },
  { title: "CPU reserved", cell: (usage) => hours(usage.vcpu_seconds) },
  { title: "Memory", cell: (usage) => gibHours(usage.memory_gib_seconds) },
  { title: "Storage", cell: (usage) => gibHours(usage.storage_gib_seconds) },
];

export function UsagePage({ query: { period, by, cursor } }) {
  const chosen = Object.hasOwn(PERIODS, period) ? period : "month";
  const load = (signal) => {
    const query = {
      ...PERIODS[chosen][1](),
      by: by ? `metadata.${by}` : "sandbox",
      cursor,
      limit: 50,
    };
    return call("usage", { query, signal, timeoutMs: REPORT_MS });
  };
  const { data: usage, error } = useQuery(load, [chosen, by, cursor], {
    everyMs: 30_000,
    patienceMs: REPORT_MS,
  });
  const periods = Object.entries(PERIODS).map(([name, [text]]) => [
    text,
    linkHere({ period: name, cursor: null }),
    name === chosen,
  ]);
  const span = usage ? `From ${moment(usage.since)} to ${moment(usage.until)}. ` : "";
  const split = ({ target }) => go(linkHere({ by: target.value.trim(), cursor: null }));
  return html`
    <${Page}
      title="Usage"
      about="${span}Months are in UTC."
    >
      <div class="toolbar">
        <${Choices} label="Period" items=${periods} />
        <input
          key=${by}
          class="filter"
          defaultValue=${by}
          maxlength="128"
          autocapitalize="off"
          onChange=${split}
          aria-label="Split by a metadata key"
          placeholder="Split by a metadata key"
        />
      </div>
      ${usage ? html`<${Report} usage=${usage} by=${by} />` : html`<${Loading} error=${error} />`}
    <//>
  `;
}

function Report({ usage, by }) {
  const part = ({ key }) => html`
    <span class="clip">
      ${!by && key?.startsWith("sb")
        ? html`<${SandboxLink} id=${key} />`
        : printable(key ?? `Without ${by}`)}
    </span>
  `;
  const columns = [
    { title: by ?? "Sandbox, template, snapshot or volume", width: "34%", cell: part },
    ...FIGURES.map((each) => ({ ...each, look: "end" })),
  ];
  const totals = [{ title: "Sandboxes", cell: ({ sandboxes }) => number(sandboxes) }, ...FIGURES];
  return html`
    ${
      !usage.cpu_seconds_are_whole &&
      html`
        <${Callout} tone="warning" title="Some of this period's CPU samples have expired" />
      `
    }
    <div class="tiles">
      ${totals.map(
        ({ title, cell }) => html`
          <div class="card tile">
            <span class="faint">${title}</span>
            <b>${cell(usage)}</b>
          </div>
        `,
      )}
    </div>
    <div class="card">
      <${Table}
        label="Usage"
        columns=${columns}
        rows=${usage.parts}
        keyOf=${({ key }) => JSON.stringify(key)}
        empty="Nothing was used."
      />
    </div>
    <${Pager} next=${usage.next_cursor} />
  `;
}
