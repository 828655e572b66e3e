// The fields that a create and a build share, each with a function that gives its part of the
// request.

import { html, useState } from "../lib/preact.js";
import { Field, numberIn, Select } from "./form.js";

const NETWORK_MODES = {
  none: "No network",
  allowlist: "Only some hosts",
  public: "The public internet",
};

export const SizeFields = () => html`
  <div class="columns">
    <${Field} label="CPUs" name="cpus" type="number" min="1" max="32" placeholder="Default" />
    <${Field} label="Memory, MiB" name="memory_mib" type="number" min="128" placeholder="Default" />
    <${Field} label="Disk, MiB" name="disk_mib" type="number" min="1024" placeholder="Default" />
  </div>
`;

export const sizeIn = ({ cpus, memory_mib, disk_mib }) => ({
  cpus: numberIn(cpus),
  memory_mib: numberIn(memory_mib),
  disk_mib: numberIn(disk_mib),
});

export function NetworkFields() {
  const [mode, setMode] = useState("none");
  return html`
    <${Select}
      label="Network"
      name="mode"
      options=${NETWORK_MODES}
      onChange=${({ target }) => setMode(target.value)}
    />
    ${
      mode === "allowlist" &&
      html`
      <${Field} as="textarea" label="Allowed hosts" name="network" rows="3" required
        hint="One on each line, such as api.example.com or *.example.com" />
    `
    }
  `;
}

export const networkIn = ({ mode, network }) => ({
  network: { mode, allow: network?.split(/[\s,]+/).filter(Boolean) },
});

export const ImageFields = () => html`
  <${Field} label="Image" name="image" required placeholder="registry.example.com/team/tools:1" />
  <div class="columns">
    <${Field} label="Registry user" name="registry_user" placeholder="Optional" />
    <${Field}
      label="Secret with its password"
      name="registry_secret"
      placeholder="A secret's name"
    />
  </div>
`;

export const imageIn = ({ image, registry_user, registry_secret }) => ({
  image,
  registry_user,
  registry_secret,
});
