// The form for a new sandbox.

import { change } from "../api/changes.js";
import { call } from "../api/client.js";
import { useQuery } from "../api/queries.js";
import { moment, nameOf } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { link, replace } from "../lib/route.js";
import { Needs, Page } from "../ui/basics.js";
import { Field, Form, NameField, numberIn, pairsIn, Select } from "../ui/form.js";
import {
  ImageFields,
  imageIn,
  NetworkFields,
  networkIn,
  SizeFields,
  sizeIn,
} from "../ui/vm-fields.js";
import { UNPREPARED, useBuiltIns } from "./templates.js";

const SOURCES = { template: "A template", image: "An OCI image", snapshot: "A snapshot" };
const RECORDING = { "": "The tenant's default", yes: "Each command and its output", no: "Off" };

async function create(values) {
  const body = {
    name: values.name,
    template: values.template,
    snapshot_id: values.snapshot_id,
    record: values.record && values.record === "yes",
    idle_timeout_s: numberIn(values.idle_timeout_s, 60),
    timeout_s: numberIn(values.timeout_s, 60),
    env: pairsIn("env", values.env),
    metadata: pairsIn("metadata", values.metadata),
    ...imageIn(values),
    ...sizeIn(values),
    ...networkIn(values),
  };
  const { sandbox_id } = await change("POST", "sandboxes", { body });
  replace(link(["sandboxes", sandbox_id]));
}

export function CreatePage({ query }) {
  const [source, setSource] = useState(query.snapshot ? "snapshot" : "template");
  return html`
    <${Page} title="New sandbox" under=${["Sandboxes", "sandboxes"]}>
      <${Needs} scope="use" what="Creating a sandbox">
        <div class="card padded narrow">
          <${Form} action="Create" submit=${create}>
            <${NameField} placeholder="Optional" />
            <${Select}
              label="Start from"
              options=${SOURCES}
              value=${source}
              onChange=${({ target }) => setSource(target.value)}
            />
            ${
              source === "template" &&
              html`
                <${TemplateField} initial=${query.template ?? "base"} />
              `
            }
            ${source === "image" && html`<${ImageFields} />`}
            ${source === "snapshot" && html`<${SnapshotField} initial=${query.snapshot ?? ""} />`}
            ${source !== "snapshot" && html`<${SizeFields} />`}
            <${NetworkFields} />
            <${Select}
              label="Record"
              name="record"
              options=${RECORDING}
              hint="A record can be read after the sandbox is suspended or deleted."
            />
            <details>
              <summary>Timers, variables and metadata</summary>
              <div class="columns">
                <${Field}
                  label="Suspend when idle, minutes"
                  name="idle_timeout_s"
                  type="number"
                  min="1"
                  placeholder="Default"
                />
                <${Field}
                  label="Delete after, minutes"
                  name="timeout_s"
                  type="number"
                  min="1"
                  placeholder="Never"
                />
              </div>
              <${Field}
                as="textarea"
                label="Variables"
                name="env"
                rows="3"
                hint="KEY=VALUE on each line. Every command gets them."
              />
              <${Field}
                as="textarea"
                label="Metadata"
                name="metadata"
                rows="2"
                hint="KEY=VALUE on each line, to find it by."
              />
            </details>
          <//>
        </div>
      <//>
    <//>
  `;
}

function useListed(path) {
  return (
    useQuery((signal) => call(path, { query: { limit: 500 }, signal }), [], { everyMs: 30_000 })
      .data?.items ?? []
  );
}

function TemplateField({ initial }) {
  const tagged = ({ name, versions }) =>
    versions.flatMap(({ tags }) => tags.map((tag) => `${name}:${tag}`));
  const own = useListed("templates")
    .flatMap(tagged)
    .map((each) => each.replace(/:latest$/, ""));
  const builtIns = useBuiltIns();
  const options = Object.fromEntries(
    [...builtIns.map((each) => each.name), ...own].map((each) => [each, each]),
  );
  const hintOf = (name) => {
    const found = builtIns.find((each) => each.name === name);
    return found && `${found.description}. ${found.prepared ? "" : UNPREPARED}`;
  };
  return html`
    <${KeptSelect}
      label="Template"
      name="template"
      options=${options}
      initial=${initial}
      hintOf=${hintOf}
    />
  `;
}

function SnapshotField({ initial }) {
  const listed = useListed("snapshots").map((each) => [
    each.id,
    `${nameOf(each)} · ${moment(each.created_at)}`,
  ]);
  const options = Object.fromEntries([["", "Choose one"], ...listed]);
  return html`
    <${KeptSelect}
      label="Snapshot"
      name="snapshot_id"
      required
      options=${options}
      initial=${initial}
    />
  `;
}

// What is chosen stays chosen, also if it leaves the list. The API then says that it is gone.
function KeptSelect({ options, initial, hintOf, ...attributes }) {
  const [value, setValue] = useState(initial);
  const kept = Object.hasOwn(options, value) ? options : { ...options, [value]: value };
  return html`
    <${Select}
      options=${kept}
      value=${value}
      hint=${hintOf?.(value)}
      onChange=${({ target }) => setValue(target.value)}
      ...${attributes}
    />
  `;
}
