// What a sandbox has done, newest first. It all comes from outside the guest, so it can be read in
// any state.

import { call, callAll } from "../api/client.js";
import { useHistory } from "../api/history.js";
import { useQuery } from "../api/queries.js";
import { may } from "../api/session.js";
import { clock, day, duration, moment, secondsBetween } from "../lib/format.js";
import { html, useMemo, useRef, useState } from "../lib/preact.js";
import { printable } from "../lib/text.js";
import { Button, Elapsed, Empty, Loading } from "../ui/basics.js";
import { Icon } from "../ui/icons.js";
import { CommandBody, IncidentBody, OperationBody } from "./row-bodies.js";
import { eventsOf, rowsOf } from "./rows.js";

const LIFECYCLE = ["operation.*", "sandbox.*", "build.output"];
const VIEWS = {
  All: { types: [...LIFECYCLE, "command.*", "file.*", "egress.*", "activity.*"] },
  Commands: { types: ["command.*"] },
  Operations: { types: LIFECYCLE },
  Failures: {
    types: [...LIFECYCLE, "command.*", "file.*"],
    pageSize: 1000,
    keeps: (row) => row.tone === "bad",
  },
};
const BODIES = { command: CommandBody, operation: OperationBody, incident: IncidentBody };
const IDS_AT_ONCE = 100;
const MAX_RUNNING_COMMANDS = 128;

export function Timeline({ box }) {
  const [view, setView] = useState("All");
  const { types, pageSize = 200, keeps = () => true } = VIEWS[view];
  const filter = { sandbox_id: box.id, type: types };
  const { events, error, loadOlder } = useHistory(filter, pageSize, box.region);
  const inherited = useInherited(box, Boolean(events) && !loadOlder && types.includes("command.*"));
  const rows = useMemo(
    () => rowsOf([...(inherited ?? []), ...(events ?? [])]).filter(keeps),
    [events, inherited],
  );
  const records = useRecords(box, rows);
  const row = (each, index) => {
    const isNewDay = day(each.start.time) !== day(rows[index - 1]?.start.time ?? Date.now());
    return html`
      <${Row}
        key=${each.id}
        box=${box}
        row=${each}
        record=${records.get(each.id)}
        isNewDay=${isNewDay}
      />
    `;
  };
  return html`
    <div class="toolbar">
      <div class="chips" role="group" aria-label="Rows to show">
        ${Object.keys(VIEWS).map(
          (name) => html`
            <button aria-pressed=${name === view} onClick=${() => setView(name)}>${name}</button>
          `,
        )}
      </div>
      ${
        !box.record &&
        html`
          <small class="faint">
            This sandbox keeps no record, so only each program's name is known.
          </small>
        `
      }
    </div>
    <div class="card">
      ${!events && html`<${Loading} error=${error} />`}
      ${
        events &&
        !rows.length &&
        html`
          <${Empty}>${loadOlder ? "None among the newest events." : "None."}<//>
        `
      }
      <ol class="timeline" aria-label="Timeline">
        ${rows.map(row)}
      </ol>
    </div>
    ${loadOlder && html`<div class="pager"><${Button} act=${loadOlder}>Show older rows<//></div>`}
  `;
}

// A command that was running in the snapshot that the sandbox came from is in its record, but not
// in its history. This gives the events that it would have had.
function useInherited(box, isWanted) {
  const load = async (signal) => {
    if (!(isWanted && box.record && may("use"))) return [];
    const query = { source: "record", output: "none", limit: MAX_RUNNING_COMMANDS };
    const { items } = await call(`sandboxes/${box.id}/commands`, { query, signal });
    return items.filter((each) => new Date(each.started_at) < new Date(box.created_at));
  };
  // The worker reports these commands a moment after the sandbox has started.
  const isNew = () => Date.now() - new Date(box.created_at) < 60_000;
  const everyMs = (found) => (isNew() || found.some((each) => !each.outcome) ? 3000 : 60_000);
  const { data } = useQuery(load, [isWanted, box.state], { everyMs });
  return useMemo(() => data?.flatMap(eventsOf), [data]);
}

// The record of each command among `rows`, without its output. It is null for one whose record has
// expired.
function useRecords(box, rows) {
  const known = useRef(new Map()).current;
  const wanted =
    box.record && may("use")
      ? rows.filter((row) => row.kind === "command" && !known.has(row.id))
      : [];
  // These are the oldest, so that new commands do not interrupt the read.
  const ids = wanted.slice(-IDS_AT_ONCE).map((row) => row.id);
  const load = async (signal) => {
    if (!ids.length) return;
    const query = { source: "record", output: "none", id: ids, limit: IDS_AT_ONCE };
    const found = await callAll(`sandboxes/${box.id}/commands`, { query, signal });
    for (const id of ids) known.set(id, found.find((each) => each.id === id) ?? null);
  };
  useQuery(load, [ids.at(-1)], { everyMs: 60_000 });
  return known;
}

function Row({ box, row, record, isNewDay }) {
  const [isOpen, setOpen] = useState(false);
  const { kind, tone, start, end } = row;
  const title = record ? record.line.slice(0, 300) || "(login shell)" : row.title;
  const took = end
    ? duration(record?.duration_s ?? secondsBetween(start.time, end.time))
    : tone === "busy" && html`<${Elapsed} since=${start.time} />`;
  return html`
    <li class="${kind} ${tone}">
      ${isNewDay && html`<h3 class="day">${day(start.time)}</h3>`}
      <details onToggle=${({ target }) => setOpen(target.open)}>
        <summary>
          <span
            class="mark"
            role="img"
            aria-label=${tone === "bad" ? "Failed" : null}
            aria-hidden=${tone !== "bad"}
          >
            <${Icon} name=${tone} />
          </span>
          <time datetime=${start.time} title=${moment(start.time)}>${clock(start.time)}</time>
          <span class="what clip ${record?.kind === "code" ? "code" : ""}">
            ${printable(title)}
          </span>
          <span class="outcome clip">${row.outcome}${row.times > 1 && `, ${row.times} times`}</span>
          <span class="took">${took}</span>
        </summary>
        ${isOpen && html`<div class="body"><${BODIES[kind]} box=${box} row=${row} /></div>`}
      </details>
    </li>
  `;
}
