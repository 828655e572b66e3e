// The dialogs of the file browser.

import { useOnce } from "../api/queries.js";
import { bytes, count } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { go, linkHere } from "../lib/route.js";
import { printable } from "../lib/text.js";
import { Empty, Loading } from "../ui/basics.js";
import { ask, openDialog } from "../ui/dialog.js";
import { Field } from "../ui/form.js";
import { encode, join, pathOf } from "./paths.js";
import { callFiles, download, preview, PREVIEW_BYTES, upload } from "./transfers.js";

export const folderLink = (path) => linkHere({ path, cursor: null });

// What is at a path, or null.
function statOrNull(place, path) {
  return callFiles(place, "files/stat", path).catch((error) => {
    if (error.code !== "file_not_found") throw error;
    return null;
  });
}

export async function openEntry(place, entry) {
  // A symlink may lead to a folder.
  if (entry.type === "symlink" && (await statOrNull(place, `${pathOf(entry)}/.`)))
    return go(folderLink(pathOf(entry)));
  openDialog(
    printable(entry.name),
    (close) => html`<${Preview} place=${place} entry=${entry} close=${close} />`,
    { isWide: true },
  );
}

function Preview({ place, entry, close }) {
  const { data, error } = useOnce((signal) => preview(place, entry, signal), []);
  const save = () => {
    close();
    download(place, entry);
  };
  return html`
    <div class="form">
      ${
        !data
          ? html`<${Loading} error=${error} />`
          : data.text
            ? html`
                <pre class="output" tabindex="0" role="region" aria-label="Content">
${printable(data.text.replaceAll("\r\n", "\n"))}</pre>
              `
            : html`
                <${Empty}>
                  ${data.text === null ? "This file is not text." : "This file is empty."}
                <//>
              `
      }
      ${
        data?.text &&
        data.isCut &&
        html`
          <p class="faint">These are its first ${bytes(PREVIEW_BYTES)}.</p>
        `
      }
      <div class="actions">
        <button onClick=${close}>Close</button>
        <button class="primary" onClick=${save}>Download</button>
      </div>
    </div>
  `;
}

// It asks before it replaces a file. The listing may be old or partial, so it asks the guest what
// is there.
export async function uploadFiles(place, folder, files, onDone) {
  const taken = [];
  for (const { name } of files)
    if (await statOrNull(place, join(folder, name))) taken.push(printable(name));
  const start = () => void upload(place, folder, files).then(onDone);
  if (!taken.length) return start();
  ask({
    title: `Replace ${count(taken.length, "file")}?`,
    body: html`<p>This folder already has <strong>${taken.join(", ")}</strong>.</p>`,
    action: "Replace",
    isDanger: true,
    submit: start,
  });
}

export function makeFolder(place, folder, onDone) {
  ask({
    title: "New folder",
    body: html`<${Field} label="Name" name="name" required pattern=${".*\\S.*"} />`,
    action: "Create",
    submit: ({ name }) =>
      callFiles(place, "files/mkdir", join(folder, name), { method: "POST" }).then(onDone),
  });
}

export function removeEntry(place, entry, onDone) {
  const isFolder = entry.type === "folder";
  const more = isFolder && "and all that is in it ";
  ask({
    title: `Delete this ${isFolder ? "folder" : "file"}?`,
    body: html`<p><strong>${printable(entry.path)}</strong> ${more}will be gone for good.</p>`,
    action: "Delete",
    isDanger: true,
    submit: () =>
      callFiles(place, "files", pathOf(entry), {
        method: "DELETE",
        query: { recursive: isFolder },
      }).then(onDone),
  });
}

export function goToFolder() {
  ask({
    title: "Go to a folder",
    body: html`<${Field} label="Path" name="path" required placeholder="/var/log" />`,
    action: "Go",
    submit: ({ path = "." }) => go(folderLink(encode(path))),
  });
}
