// The file browser. It reads a folder only when asked, because each call into a sandbox counts as
// activity.

import { call } from "../api/client.js";
import { sentence } from "../api/errors.js";
import { useOnce } from "../api/queries.js";
import { bytes, moment } from "../lib/format.js";
import { html, useRef, useState } from "../lib/preact.js";
import { go, linkHere } from "../lib/route.js";
import { printable } from "../lib/text.js";
import { Button, Empty, Loading } from "../ui/basics.js";
import { Check } from "../ui/form.js";
import { Icon } from "../ui/icons.js";
import { notify } from "../ui/notices.js";
import { Pager, Table } from "../ui/table.js";
import { wake } from "./actions.js";
import {
  folderLink,
  goToFolder,
  makeFolder,
  openEntry,
  removeEntry,
  uploadFiles,
} from "./file-dialogs.js";
import { ancestors, checked, pathOf } from "./paths.js";
import { callFiles, download } from "./transfers.js";

const PAGE_SIZE = 500;

export function Files({ box, query }) {
  if (box.state === "running") return html`<${Browser} id=${box.id} query=${query} />`;
  const canWake = ["paused", "suspended"].includes(box.state);
  return html`
    <div class="card">
      <${Empty}>
        The sandbox is ${box.state}, and files can be read only while it runs.
        ${canWake && html`<${Button} class="primary" act=${() => wake(box)}>Wake it<//>`}
      <//>
    </div>
  `;
}

async function readFolder(place, path, cursor, signal) {
  // The page may not know yet that the sandbox is suspended, and the next call would wake it.
  const { state } = await call(`sandboxes/${place.id}`, { signal });
  if (state !== "running") throw new Error(`The sandbox is ${state}.`);
  const folder = path.startsWith("/")
    ? path
    : pathOf(await callFiles(place, "files/stat", path, { signal }));
  const { items, next_cursor } = await callFiles(place, "files/list", folder, {
    query: { cursor, limit: PAGE_SIZE },
    signal,
  });
  const isFolder = (entry) => entry.type === "folder";
  return { folder, next_cursor, entries: items.toSorted((a, b) => isFolder(b) - isFolder(a)) };
}

function Browser({ id, query: { path: typed = ".", user, cursor } }) {
  const [place, path] = [{ id, user }, checked(typed)];
  const { data, error, reload } = useOnce(
    (signal) => readFolder(place, path, cursor, signal),
    [path, user, cursor],
  );
  const [chooser, listing] = [useRef(), useRef()];
  const [isDropping, setDropping] = useState(false);
  const folder = data?.folder ?? (path.startsWith("/") ? path : "/");
  const send = (files) =>
    uploadFiles(place, folder, files, reload).catch((why) =>
      notify({ tone: "bad", title: sentence(why) }),
    );
  const choose = ({ target }) => {
    if (target.files.length) send([...target.files]);
    target.value = "";
  };
  const changeUser = ({ target }) =>
    go(linkHere({ user: target.checked && "root", path: data?.folder ?? path }));
  const hover = (event) => {
    event.preventDefault();
    setDropping(event.type === "dragover");
  };
  const drop = (event) => {
    hover(event);
    const { items, files } = event.dataTransfer;
    if ([...items].some((each) => each.webkitGetAsEntry()?.isDirectory))
      notify({ tone: "bad", title: "Drop files here. To copy a folder, use sandlot cp." });
    else if (data && files.length) send([...files]);
  };
  // The link that opens a folder goes away with its row, so the focus moves to the listing.
  const keepFocus = () => listing.current.focus({ preventScroll: true });
  return html`
    <div class="toolbar spread">
      <nav class="crumbs mono" aria-label="Path" onClick=${keepFocus}>
        ${ancestors(folder).map(([name, to]) => html`<a key=${to} href=${folderLink(to)}>${name}</a>`)}
      </nav>
      <div class="actions">
        <${Check}
          label="As root"
          checked=${user === "root"}
          onChange=${changeUser}
        />
        <${Button} act=${goToFolder}>Go to<//>
        <${Button} act=${reload}>Refresh<//>
        <${Button} isEnabled=${Boolean(data)} act=${() => makeFolder(place, folder, reload)}>
          New folder
        <//>
        <${Button} class="primary" isEnabled=${Boolean(data)} act=${() => chooser.current.click()}>
          Upload
        <//>
        <input ref=${chooser} type="file" multiple hidden onChange=${choose} />
      </div>
    </div>
    <div
      ref=${listing}
      tabindex="-1"
      class="card listing ${isDropping ? "dropping" : ""}"
      onDragOver=${hover}
      onDragLeave=${hover}
      onDrop=${drop}
    >
      ${
        data
          ? html`
              <${Table}
                label="Files"
                columns=${columnsOf(place, reload, keepFocus)}
                rows=${data.entries}
                keyOf=${pathOf}
                empty="This folder is empty. Drop files here to upload them."
              />
            `
          : html`<${Loading} error=${error} />`
      }
    </div>
    <${Pager} next=${data?.next_cursor} />
  `;
}

function columnsOf(place, reload, keepFocus) {
  const name = (entry) => {
    const text = printable(entry.name) + (entry.target ? ` → ${printable(entry.target)}` : "");
    const label = html`<${Icon} name=${entry.type} /><span class="clip">${text}</span>`;
    if (entry.type === "folder")
      return html`
        <a class="entry" title=${text} href=${folderLink(pathOf(entry))} onClick=${keepFocus}>
          ${label}
        </a>
      `;
    return html`
      <${Button}
        class="entry"
        title=${text}
        isEnabled=${entry.type !== "other"}
        act=${() => openEntry(place, entry)}
      >
        ${label}
      <//>
    `;
  };
  const buttons = (entry) => html`
    ${
      ["file", "folder"].includes(entry.type) &&
      html`
        <${Button}
          class="small"
          aria-label="Download ${printable(entry.name)}"
          act=${() => download(place, entry)}
        >
          Download
        <//>
      `
    }
    <${Button}
      class="small"
      aria-label="Delete ${printable(entry.name)}"
      act=${() => removeEntry(place, entry, reload)}
    >
      Delete
    <//>
  `;
  return [
    { title: "Name", cell: name },
    {
      title: "Size",
      width: "7rem",
      look: "bare end",
      cell: (entry) => entry.type === "file" && bytes(entry.size_bytes),
    },
    {
      title: "Mode",
      width: "5rem",
      look: "bare desktop",
      cell: ({ mode }) => mode.toString(8).padStart(3, "0"),
    },
    {
      title: "Modified",
      width: "13rem",
      look: "bare desktop",
      cell: ({ modified_at }) => moment(modified_at),
    },
    { title: "Actions", width: "12rem", look: "buttons", cell: buttons },
  ];
}
