// All of a sandbox's settings.

import { capital, duration, mebibytes, moment, pairs, size } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { printable } from "../lib/text.js";
import { CopyButton, Facts, SandboxLink } from "../ui/basics.js";

const MODES = { none: "None", allowlist: "Only the allowed hosts", public: "The public internet" };

const lines = (list) =>
  list?.length > 0 && list.map((each) => html`<div class="mono">${printable(each)}</div>`);

const mount = ({ name, path, version, read_only }) =>
  `${name} at ${path}, version ${version}${read_only ? ", read-only" : ""}`;

function replica({ replica_region, replica_age_s, replica_error }) {
  const age = replica_age_s === null ? "not copied yet" : `${duration(replica_age_s)} old`;
  const failure = replica_error ? `. The last copy failed: ${printable(replica_error)}` : "";
  return `In ${replica_region}, ${age}${failure}`;
}

export function Details({ box }) {
  const { network } = box;
  const injections = network.inject?.map(({ secret, host }) => `${secret} for ${host}`);
  const items = [
    ["Id", html`<span class="mono">${box.id}</span> <${CopyButton} text=${box.id} />`],
    ["Created", moment(box.created_at)],
    ["Region", box.region],
    ["Replica", box.replica_region && replica(box)],
    ["Template", box.template],
    ["From the snapshot", box.snapshot_id],
    ["Fork of", box.parent_id && html`<${SandboxLink} id=${box.parent_id} />`],
    ["Size", `${size(box)}, and a disk of ${mebibytes(box.disk_mib)}`],
    ["Volumes", lines(box.volumes.map(mount))],
    ["Record", box.record ? "Each command and its output" : "Off"],
    ["Network", MODES[network.mode]],
    ["Allowed hosts", lines([...(network.allow ?? []), ...(network.passthrough ?? [])])],
    ["Denied hosts", lines(network.deny)],
    ["Secrets", lines(injections)],
    ["Public ports", box.public_ports.map((port) => port || "All").join(", ")],
    [
      "When idle",
      box.idle_timeout_s
        ? `${capital(box.on_idle)} after ${duration(box.idle_timeout_s)}`
        : "It keeps running",
    ],
    ["Time limit", box.timeout_at && `${capital(box.on_timeout)} at ${moment(box.timeout_at)}`],
    [
      "Checkpoints",
      box.checkpoint_every_s
        ? `Every ${duration(box.checkpoint_every_s)}, and ${box.checkpoints_kept} are kept`
        : "Off",
    ],
    ["Variables", lines(box.env_names)],
    ["Metadata", lines(pairs(box.metadata))],
  ];
  return html`<div class="card padded"><${Facts} items=${items} /></div>`;
}
