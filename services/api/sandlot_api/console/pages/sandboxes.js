// The list of sandboxes. The API filters and pages it, so its length does not matter.

import { causeOf } from "../api/errors.js";
import { may } from "../api/session.js";
import { capital, nameOf, pairs, size } from "../lib/format.js";
import { html, useEffect, useRef } from "../lib/preact.js";
import { link, replace } from "../lib/route.js";
import { printable } from "../lib/text.js";
import { Badge, Choices, Page, Time } from "../ui/basics.js";
import { LiveTable } from "../ui/table.js";
import { parseFilter, STATES, withState } from "./filter.js";

const TYPING_MS = 200;

const filtered = (q) => link(["sandboxes"], { q });
const clipped = (text) => html`<span class="clip" title=${text}>${text}</span>`;

const COLUMNS = [
  {
    title: "Sandbox",
    width: "26%",
    cell: (box) => html`
      <a class="clip name" href=${link(["sandboxes", box.id])} title=${nameOf(box)}>
        ${nameOf(box)}
      </a>
    `,
  },
  {
    title: "State",
    width: "14%",
    look: "bare",
    cell: ({ state, cause }) =>
      html`<${Badge} state=${state} />${cause && html`<small>${clipped(causeOf(cause))}</small>`}`,
  },
  { title: "Template", width: "12%", look: "bare", cell: (box) => clipped(box.template) },
  { title: "Size", width: "15%", look: "bare", cell: (box) => clipped(size(box)) },
  {
    title: "Metadata",
    look: "bare last",
    cell: (box) => clipped(printable(pairs(box.metadata).join(" "))),
  },
  {
    title: "Created",
    width: "11%",
    look: "bare end",
    cell: (box) => html`<${Time} at=${box.created_at} />`,
  },
];

export function SandboxesPage({ query: { q = "" } }) {
  const filter = parseFilter(q);
  const chip = (state) => [
    capital(state ?? "current"),
    filtered(withState(q, state)),
    state ? filter.state.includes(state) : !filter.state.length,
  ];
  const create =
    may("use") && html`<a class="button primary" href=${link(["new"])}>New sandbox</a>`;
  const empty = html`
    <strong>${q ? "No sandbox matches." : "No sandboxes."}</strong>
    ${
      !filter.state.includes("deleted") &&
      html`
        <a href=${filtered(withState(q, "deleted"))}>Look among the deleted ones</a>
      `
    }
  `;
  return html`
    <${Page} title="Sandboxes" actions=${create}>
      <div class="toolbar">
        <${FilterInput} text=${q} />
        <${Choices} label="States" items=${[null, ...STATES].map(chip)} />
      </div>
      <${LiveTable}
        label="Sandboxes"
        path="sandboxes"
        filter=${filter}
        columns=${COLUMNS}
        empty=${empty}
      />
    <//>
  `;
}

function FilterInput({ text }) {
  const [input, timer, typed] = [useRef(), useRef(), useRef()];
  // The address follows the typing a moment later, and must not undo what has been typed since.
  useEffect(() => {
    if (text !== typed.current) input.current.value = text;
    typed.current = null;
  }, [text]);
  useEffect(() => {
    const focus = (event) => {
      if (event.key !== "/" || event.target === input.current) return;
      event.preventDefault();
      input.current.focus();
    };
    addEventListener("keydown", focus);
    return () => removeEventListener("keydown", focus);
  }, []);
  const type = ({ target }) => {
    clearTimeout(timer.current);
    // The user may have opened a sandbox meanwhile.
    const address = location.hash;
    timer.current = setTimeout(
      () => address === location.hash && replace(filtered((typed.current = target.value))),
      TYPING_MS,
    );
  };
  return html`
    <input
      ref=${input}
      class="filter"
      type="search"
      aria-label="Filter"
      aria-keyshortcuts="/"
      autocapitalize="off"
      placeholder="Filter: a name, a state, key=value"
      onInput=${type}
    />
  `;
}
