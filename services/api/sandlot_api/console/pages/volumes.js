// The tenant's volumes.

import { operate } from "../api/changes.js";
import { may } from "../api/session.js";
import { bytes, mebibytes, nameAndId } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { link } from "../lib/route.js";
import { Button, Page, Time } from "../ui/basics.js";
import { ask } from "../ui/dialog.js";
import { Field, NameField, numberIn } from "../ui/form.js";
import { LiveTable } from "../ui/table.js";

const title = (volume) => html`
  <span class="clip name" title=${nameAndId(volume)}>${volume.name}</span>
  <small class="faint">
    ${mebibytes(volume.size_mib)}${volume.deleted_with && ", deleted with its writer"}
  </small>
`;

const version = ({ version, committed_at }) => html`
  ${version}${committed_at && html`<span class="faint"> · <${Time} at=${committed_at} /></span>`}
`;

const writer = ({ writer_id, writer_name }) =>
  writer_id
    ? html`<a class="clip" href=${link(["sandboxes", writer_id])}>${writer_name ?? writer_id}</a>`
    : "None";

// A volume with a writer cannot be deleted, and one without has nothing to commit.
const buttons = (volume) => {
  const [text, act] = volume.writer_id ? ["Commit", commit] : ["Delete", deleteVolume];
  return html`
    <${Button} class="small" aria-label="${text} ${volume.name}" act=${() => act(volume)}>
      ${text}
    <//>
  `;
};

export function VolumesPage() {
  const columns = [
    { title: "Volume", cell: title },
    { title: "Stored", width: "12%", cell: ({ stored_bytes }) => bytes(stored_bytes) },
    { title: "Version", width: "18%", cell: version },
    { title: "Writer", width: "24%", cell: writer },
    may("use") && { title: "Actions", width: "7rem", look: "buttons", cell: buttons },
  ];
  return html`
    <${Page}
      title="Volumes"
      about="Disks that outlive sandboxes. One sandbox at a time writes to each."
      actions=${may("use") && html`<${Button} class="primary" act=${createVolume}>New volume<//>`}
    >
      <${LiveTable} label="Volumes" path="volumes" columns=${columns} empty="No volumes." />
    <//>
  `;
}

function createVolume() {
  ask({
    title: "New volume",
    body: html`
      <${NameField} required />
      <${Field}
        label="Size in MiB"
        name="size_mib"
        type="number"
        min="16"
        hint="By default 4096, or the size of its source."
      />
      <${Field} label="Source" name="from" hint="A volume to begin with. It is not copied." />
    `,
    action: "Create",
    submit: (values) =>
      operate("POST", "volumes", {
        body: { ...values, size_mib: numberIn(values.size_mib) },
        what: `Create ${values.name}`,
      }),
  });
}

const commit = ({ id, name }) => operate("POST", `volumes/${id}/commit`, { what: `Commit ${name}` });

function deleteVolume(volume) {
  ask({
    title: "Delete this volume?",
    body: html`
      <p><strong>${nameAndId(volume)}</strong> will be gone for good, with its files.</p>
      <p>Sandboxes that read it, and volumes that were made from it, stay whole.</p>
    `,
    action: "Delete",
    isDanger: true,
    submit: () => operate("DELETE", `volumes/${volume.id}`, { what: `Delete ${volume.name}` }),
  });
}
