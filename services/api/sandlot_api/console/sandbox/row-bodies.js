// What a row of the timeline opens to.

import { call } from "../api/client.js";
import { causeOf, messageOf } from "../api/errors.js";
import { useQuery } from "../api/queries.js";
import { may } from "../api/session.js";
import { bytes, capital, duration, moment, secondsBetween, words } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { printable } from "../lib/text.js";
import { Button, Facts, Loading, Output, SandboxLink } from "../ui/basics.js";

const FITS_ITS_ROW = /^.{0,32}$/;
const KINDS = { session: "A session", code: "The interpreter" };

const note = (text) => html`<p class="faint">${text}</p>`;
const factsOf = ({ id, start }) => [
  ["Time", moment(start.time)],
  ["Key", start.actor],
  ["Id", id],
];

export function CommandBody({ box, row }) {
  if (!may("use"))
    return html`
      ${note("A command's line and output need a key with the scope use.")}
      <${Facts} items=${factsOf(row)} />
    `;
  return html`<${box.record ? Recorded : Unrecorded} box=${box} row=${row} />`;
}

function Recorded({ box, row }) {
  const load = (signal) =>
    call(`sandboxes/${box.id}/commands`, { query: { source: "record", id: row.id }, signal });
  const everyMs = ({ items: [found] }) => (found && !found.outcome ? 1000 : 600_000);
  const { data, error } = useQuery(load, [row.id], { everyMs });
  if (!data) return html`<${Loading} error=${error} />`;
  const [record] = data.items;
  if (!record) return note("Its record has expired, or has given way to newer ones.");
  const facts = [
    ["Ran in", KINDS[record.kind]],
    ["Folder", record.cwd && printable(record.cwd)],
    ["User", record.user],
    ...factsOf(row),
  ];
  return html`
    ${
      !FITS_ITS_ROW.test(record.line) &&
      html`
        <pre class="line" tabindex="0" role="region" aria-label="Command">
${printable(record.line)}${record.line_truncated && " …"}</pre>
      `
    }
    <${Streams} command=${record} />
    ${record.incomplete && note("It ended unseen, so its last output may be missing.")}
    <${Facts} items=${facts} />
  `;
}

// Only the guest has the output. Asking it counts as activity, so that takes a click.
function Unrecorded({ box, row }) {
  const [command, setCommand] = useState(null);
  const read = async () => setCommand(await call(`sandboxes/${box.id}/commands/${row.id}`));
  return html`
    ${command && html`<${Streams} command=${command} />`}
    ${!command && note("Its line and output were not recorded.")}
    ${
      box.state === "running" &&
      html`
        <${Button} class="small" act=${read}>Ask the sandbox for its output<//>
      `
    }
    <${Facts} items=${factsOf(row)} />
  `;
}

function Streams({ command }) {
  const sizeOf = (name) => command[`${name}_bytes`] > 0 && bytes(command[`${name}_bytes`]);
  const stream = (name) =>
    command[name] &&
    html`
      <h4>
        ${name} <span class="faint">${sizeOf(name)}</span>
      </h4>
      <${Output} label=${name} text=${command[name]} />
    `;
  const isSilent = !command.stdout && !command.stderr;
  return html`
    ${stream("stdout")}${stream("stderr")}
    ${isSilent && note(command.truncated ? "Its output is gone." : "It has printed nothing.")}
    ${!isSilent && command.truncated && note("Only the end of its output is kept.")}
  `;
}

const Failure = ({ code, message }) =>
  html`<h4>${causeOf(code)}</h4><${Output} label="Cause" text=${messageOf(code, message)} />`;

const childFailure = (error) => html`
  <p><${SandboxLink} id=${error.sandbox_id} /> did not start.</p>
  <${Failure} ...${error} />
`;

export function OperationBody({ row }) {
  const { start, end } = row;
  // A create has a log if its worker first had to build a template or fetch an image.
  const log = row.steps.map((each) => each.data.text ?? "").join("");
  const steps = row.steps.filter((each) => each.type !== "build.output");
  const { failure, result } = end?.data ?? {};
  const step = ({ type, time }) =>
    `${words(type.split(".")[1])} after ${duration(secondsBetween(start.time, time))}`;
  const facts = [
    [
      "Forks",
      result?.sandbox_ids?.length > 0 &&
        result.sandbox_ids.map((id) => html`<div><${SandboxLink} id=${id} /></div>`),
    ],
    ["Snapshot", result?.snapshot_id ?? start.data.options?.snapshot_id],
    ["Stood still", result?.frozen_ms > 0 && duration(result.frozen_ms / 1000)],
    ["Steps", capital(steps.map(step).join(", "))],
    ...factsOf(row),
  ];
  return html`
    ${failure && html`<${Failure} code=${failure.cause} message=${failure.message} />`}
    ${log && html`<${Output} label="Log" text=${log} />`}
    ${result?.errors?.map(childFailure)}
    <${Facts} items=${facts} />
  `;
}

export function IncidentBody({ row }) {
  const { failure, rule, allow, snapshot_id } = row.start.data;
  const facts = [
    ["Why", rule],
    ["To let it through, allow", allow],
    ["Snapshot", snapshot_id],
    ...factsOf(row),
  ];
  return html`
    ${
      failure &&
      html`
        <${Failure} code=${failure.cause} message=${failure.message} />
      `
    }
    <${Facts} items=${facts} />
  `;
}
