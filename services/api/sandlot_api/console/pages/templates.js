// The list of templates, one template's versions, and their builds.

import { change } from "../api/changes.js";
import { call } from "../api/client.js";
import { useQuery } from "../api/queries.js";
import { may } from "../api/session.js";
import { bytes, size } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { link } from "../lib/route.js";
import { Button, Empty, Loading, Page, Time } from "../ui/basics.js";
import { ask } from "../ui/dialog.js";
import { LiveTable, Table } from "../ui/table.js";
import { Builds } from "./build.js";

export const UNPREPARED = "Its first use builds it, which takes minutes.";

const createFrom = (template) =>
  may("use") &&
  html`
    <a
      class="button small"
      href=${link(["new"], { template })}
      aria-label="New sandbox from ${template}"
    >
      New sandbox
    </a>
  `;
const buildLink = (text, name) =>
  may("use") && html`<a class="button primary" href=${link(["builds"], { name })}>${text}</a>`;

const COLUMNS = [
  {
    title: "Template",
    width: "34%",
    cell: ({ name }) => html`<a class="clip name" href=${link(["templates", name])}>${name}</a>`,
  },
  { title: "Versions", cell: ({ versions }) => versions.length },
  { title: "Size", look: "bare", cell: ({ versions }) => size(versions[0]) },
  { title: "Warm pool", cell: ({ pool_size }) => pool_size },
  {
    title: "Built",
    look: "end",
    cell: ({ versions }) => html`<${Time} at=${versions[0].created_at} />`,
  },
];

export const TemplatesPage = () => html`
  <${Page}
    title="Templates"
    actions=${buildLink("New build")}
    about="A template is a disk with the memory of a running VM, so its sandboxes start without a boot."
  >
    <${BuiltIns} />
    <h2>Your templates</h2>
    <${LiveTable}
      label="Templates"
      path="templates"
      columns=${COLUMNS}
      empty="No build has made one yet."
    />
    <h2>Builds</h2>
    <${Builds} />
  <//>
`;

// Those that no template of the tenant's hides by having the same name.
export function useBuiltIns() {
  const { data } = useQuery((signal) => call("built-in-templates", { signal }), [], {
    everyMs: 10_000,
  });
  return data?.items.filter((each) => !each.hidden) ?? [];
}

function BuiltIns() {
  const tile = ({ name, description, prepared }) => html`
    <div class="card tile" key=${name}>
      <strong>${name}</strong>
      <span class="faint">
        ${description}${!prepared && html`<br /><small>${UNPREPARED}</small>`}
      </span>
      ${createFrom(name)}
    </div>
  `;
  return html`<div class="tiles">${useBuiltIns().map(tile)}</div>`;
}

export function TemplatePage({ id: name }) {
  const { data: template, error } = useQuery(
    (signal) => call(`templates/${name}`, { signal }),
    [name],
  );
  const buttons = (version) => html`
    ${createFrom(`${name}:${version.id}`)}
    <${Button}
      class="small"
      aria-label="Delete ${version.id}"
      act=${() => deleteVersion(name, version)}
    >
      Delete
    <//>
  `;
  const columns = [
    {
      title: "Version",
      width: "24%",
      cell: ({ id }) => html`<span class="clip mono">${id}</span>`,
    },
    { title: "Tags", cell: ({ tags }) => tags.join(", ") || "None" },
    { title: "Size", look: "bare", cell: size },
    { title: "Stored", width: "11%", cell: ({ stored_bytes }) => bytes(stored_bytes) },
    { title: "Built", width: "11%", cell: ({ created_at }) => html`<${Time} at=${created_at} />` },
    may("use") && { title: "Actions", width: "14rem", look: "buttons", cell: buttons },
  ];
  const missing =
    error?.status === 404
      ? html`<${Empty}>It has no version.<//>`
      : html`<${Loading} error=${error} />`;
  return html`
    <${Page}
      title=${name}
      under=${["Templates", "templates"]}
      actions=${buildLink("New build", name)}
      about=${template?.pool_size > 0 && `Each worker keeps ${template.pool_size} ready.`}
    >
      <h2>Versions</h2>
      <div class="card">
        ${
          template
            ? html`
                <${Table} label="Versions" columns=${columns} rows=${template.versions} />
              `
            : missing
        }
      </div>
      <h2>Builds</h2>
      <${Builds} template=${name} />
    <//>
  `;
}

function deleteVersion(name, { id }) {
  ask({
    title: "Delete this version?",
    body: html`
      <p>The version <strong>${id}</strong> of ${name} will be gone for good.</p>
      <p>Its sandboxes carry on.</p>
    `,
    action: "Delete",
    isDanger: true,
    submit: () => change("DELETE", `templates/${name}:${id}`),
  });
}
