// Builds of templates: their list, one build with its log, and the form for a new one.

import { cancel, change } from "../api/changes.js";
import { call } from "../api/client.js";
import { causeOf } from "../api/errors.js";
import { useHistory } from "../api/history.js";
import { useQuery } from "../api/queries.js";
import { may } from "../api/session.js";
import { bytes, duration, moment, secondsBetween } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { link, replace } from "../lib/route.js";
import {
  Badge,
  Button,
  Callout,
  Elapsed,
  Empty,
  Loading,
  Needs,
  Output,
  Page,
  Time,
} from "../ui/basics.js";
import { ask } from "../ui/dialog.js";
import { Field, Form, NameField, Select } from "../ui/form.js";
import { LiveTable } from "../ui/table.js";
import {
  ImageFields,
  imageIn,
  NetworkFields,
  networkIn,
  SizeFields,
  sizeIn,
} from "../ui/vm-fields.js";

const UNDER = ["Templates", "templates"];
const names = new Map();

// A build has only its template's id. The name is in the template's first event, also if it has no
// version.
function useTemplateName(id) {
  const load = async (signal) => {
    if (names.has(id)) return;
    const { items } = await call("events", {
      query: { target_id: id, type: "template.created", limit: 1 },
      signal,
    });
    names.set(id, items[0]?.data.name);
  };
  useQuery(load, [id], { everyMs: 60_000 });
  return names.get(id);
}

const TemplateName = ({ id }) => useTemplateName(id) ?? id;
const BuildBadge = ({ state }) =>
  html`<${Badge} state=${state === "running" ? "building" : state} />`;

function took({ created_at, finished_at }) {
  return finished_at
    ? duration(secondsBetween(created_at, finished_at))
    : html`<${Elapsed} since=${created_at} />`;
}

export function Builds({ template }) {
  const title = ({ id, target_id }) => html`
    <a class="clip name" href=${link(["builds", id])}>
      ${template ? id : html`<${TemplateName} id=${target_id} />`}
    </a>
  `;
  const columns = [
    { title: template ? "Build" : "Template", width: "34%", cell: title },
    { title: "State", look: "bare", cell: ({ state }) => html`<${BuildBadge} state=${state} />` },
    { title: "Took", cell: took },
    {
      title: "Requested",
      look: "end",
      cell: ({ created_at }) => html`<${Time} at=${created_at} />`,
    },
  ];
  return html`
    <${LiveTable}
      label="Builds"
      path="operations"
      filter=${{ kind: "build", template }}
      place="builds"
      columns=${columns}
      empty="No builds."
    />
  `;
}

export function BuildPage({ id }) {
  const { data, error } = useQuery((signal) => call(`operations/${id}`, { signal }), [id]);
  return data
    ? html`<${Build} build=${data} />`
    : html`<${Page} title="Build" under=${UNDER}><${Loading} error=${error} /><//>`;
}

function Build({ build }) {
  const { id, state, result, error } = build;
  const name = useTemplateName(build.target_id);
  const stop = () =>
    ask({
      title: "Cancel this build?",
      body: html`<p>The template stays as it was before the build.</p>`,
      action: "Cancel the build",
      isDanger: true,
      submit: () => cancel(id),
    });
  const actions =
    may("use") &&
    html`
      ${!build.finished_at && html`<${Button} act=${stop}>Cancel<//>`}
      ${
        result &&
        html`
          <a
            class="button primary"
            href=${link(["new"], { template: `${name}:${result.version}` })}
          >
            New sandbox
          </a>
        `
      }
    `;
  const requested = moment(build.created_at);
  const stored = result?.stored_bytes >= 0 && ` · ${bytes(result.stored_bytes)} stored`;
  return html`
    <${Page}
      title=${name ? `Build of ${name}` : "Build"}
      under=${name ? [name, "templates", name] : UNDER}
      actions=${actions}
      badge=${html`<${BuildBadge} state=${state} />`}
      about=${html`<span class="mono">${id}</span> · ${requested} · ${took(build)}${stored}`}
    >
      ${
        state === "failed" &&
        html`
          <${Callout} tone="bad" title=${causeOf(error.code)}>
            <${Output} label="Cause" text=${error.message} />
          <//>
        `
      }
      <${Needs} scope="use" what="Reading the log"><${Log} build=${build} /><//>
    <//>
  `;
}

function Log({ build }) {
  const filter = {
    operation_id: build.id,
    type: ["build.output", "egress.denied", "activity.dropped", "operation.*"],
  };
  const { events, error, loadOlder } = useHistory(filter, 500);
  if (!events) return html`<${Loading} error=${error} />`;
  const text = events.map(logText).join("");
  const nothing = build.finished_at
    ? "It has no log, or its log has expired."
    : "It has printed nothing yet.";
  return html`
    <div class="log">
      ${loadOlder && html`<${Button} class="small" act=${loadOlder}>Show earlier lines<//>`}
      ${text && html`<${Output} label="Log" text=${text} />`}
      ${!text && html`<div class="card"><${Empty}>${nothing}<//></div>`}
    </div>
  `;
}

function logText({ type, data }) {
  if (type === "egress.denied") return `[The build's network policy denied ${data.host}]\n`;
  if (type === "activity.dropped") return "[Some of the log came too fast, and is missing]\n";
  return data.text ?? "";
}

async function startBuild(values) {
  const { name, dockerfile, start, ready } = values;
  const body = {
    dockerfile,
    start,
    ready,
    ...imageIn(values),
    ...sizeIn(values),
    ...networkIn(values),
  };
  const { id } = await change("POST", `templates/${name}/builds`, { body });
  replace(link(["builds", id]));
}

export function NewBuildPage({ query }) {
  const [source, setSource] = useState("dockerfile");
  const hint = html`To copy files of yours into it, build with <code>sandlot template build</code>.`;
  return html`
    <${Page} title="New build" under=${UNDER}>
      <${Needs} scope="use" what="Building a template">
        <div class="card padded narrow">
          <${Form} action="Build" submit=${startBuild}>
            <${NameField}
              required
              defaultValue=${query.name}
              hint="Of a new template, or of one that gets a new version."
            />
            <${Select}
              label="Build from"
              options=${{ dockerfile: "A Dockerfile", image: "An OCI image" }}
              onChange=${({ target }) => setSource(target.value)}
            />
            ${
              source === "image"
                ? html`<${ImageFields} />`
                : html`
                    <${Field}
                      as="textarea"
                      label="Dockerfile"
                      name="dockerfile"
                      rows="8"
                      required
                      defaultValue=${"FROM base\n"}
                      hint=${hint}
                    />
                  `
            }
            <${NetworkFields} />
            <details>
              <summary>Size and start command</summary>
              <${SizeFields} />
              <${Field}
                label="Start command"
                name="start"
                hint="It runs in the background, and is part of the template."
              />
              <${Field}
                label="Ready check"
                name="ready"
                hint="The template is saved once this succeeds."
              />
            </details>
          <//>
        </div>
      <//>
    <//>
  `;
}
