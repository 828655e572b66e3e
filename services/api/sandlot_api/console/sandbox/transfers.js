// Uploads, downloads and previews. `place` is a sandbox's `id`, and the `user` to act as.

import { call, transfer } from "../api/client.js";
import { sentence } from "../api/errors.js";
import { bytes } from "../lib/format.js";
import { printable } from "../lib/text.js";
import { notify } from "../ui/notices.js";
import { join, pathOf } from "./paths.js";

export const PREVIEW_BYTES = 256 * 1024;
// Long enough for a browser that asks where to save the file.
const KEEP_DOWNLOAD_MS = 10 * 60_000;

export const callFiles = ({ id, user }, route, path, { query, ...options } = {}) =>
  call(`sandboxes/${id}/${route}?path=${path}`, { query: { user, ...query }, ...options });

// Runs a transfer under a notice with its progress. Returns null if it has failed or was canceled.
async function tracked({ id, user }, route, path, { title, size, file }) {
  const stop = new AbortController();
  const notice = notify({ tone: "busy", title, cancel: () => stop.abort() });
  const onProgress = (done) =>
    notice.update(
      size
        ? { share: done / size, text: `${bytes(done)} of ${bytes(size)}` }
        : { text: bytes(done) },
    );
  try {
    return await transfer(`sandboxes/${id}/${route}?path=${path}`, {
      query: { user },
      file,
      signal: stop.signal,
      onProgress,
    });
  } catch (error) {
    if (!stop.signal.aborted)
      notify({ tone: "bad", title: `${title}: failed`, text: sentence(error) });
    return null;
  } finally {
    notice.close();
  }
}

// It stops at the first file that fails or is canceled.
export async function upload(place, folder, files) {
  for (const [index, file] of files.entries()) {
    const which = files.length > 1 ? ` (${index + 1} of ${files.length})` : "";
    const title = `Upload ${printable(file.name)}${which}`;
    if (!(await tracked(place, "files", join(folder, file.name), { title, size: file.size, file })))
      return;
  }
  notify({
    tone: "good",
    title: `Uploaded ${files.length > 1 ? `${files.length} files` : printable(files[0].name)}`,
  });
}

// A link cannot carry the key, so the browser gets the whole file first. A broken download
// therefore saves nothing.
export async function download(place, entry) {
  const [route, name] =
    entry.type === "folder" ? ["archive", `${entry.name}.tar`] : ["files", entry.name];
  const size = entry.type === "file" && entry.size_bytes;
  const blob = await tracked(place, route, pathOf(entry), {
    title: `Download ${printable(name)}`,
    size,
  });
  if (!blob) return;
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_DOWNLOAD_MS);
}

// The start of a file. Its `text` is null if the file is binary.
export function preview(place, entry, signal) {
  const read = async (answer) => {
    const [reader, pieces] = [answer.body.getReader(), []];
    for (
      let size = 0, piece;
      size <= PREVIEW_BYTES && !(piece = await reader.read()).done;
      size += piece.value.length
    ) {
      pieces.push(piece.value);
    }
    await reader.cancel();
    const start = new Uint8Array(await new Blob(pieces).arrayBuffer());
    return { text: textOf(start.subarray(0, PREVIEW_BYTES)), isCut: start.length > PREVIEW_BYTES };
  };
  return callFiles(place, "files", pathOf(entry), { signal, read });
}

function textOf(data) {
  const utf16 = { "255,254": "utf-16le", "254,255": "utf-16be" }[data.subarray(0, 2).join()];
  if (utf16) return new TextDecoder(utf16).decode(data);
  if (data.includes(0)) return null;
  try {
    // With `stream`, a character that the cut has split is no error.
    return new TextDecoder("utf-8", { fatal: true }).decode(data, {
      stream: data.length === PREVIEW_BYTES,
    });
  } catch {
    return new TextDecoder("latin1").decode(data);
  }
}
