// A guest's paths can be any bytes, so the console keeps them percent-encoded, and decodes them
// only to show them.

import { printable } from "../lib/text.js";

export const encode = (text) => text.toWellFormed().split("/").map(encodeURIComponent).join("/");

// A path from the address may be anything. This keeps it from adding parameters to a request.
export const checked = (path) => path.replace(/%(?![0-9a-f]{2})|[^\w%./~!*'()-]/giu, encode);

export const pathOf = (entry) => entry.raw_path ?? encode(entry.path);

export const join = (folder, name) => `${folder.replace(/\/$/, "")}/${encode(name)}`;

export function shown(path) {
  // Unlike decodeURIComponent, this replaces bytes that are not UTF-8.
  return printable(new URLSearchParams(`path=${path}`).get("path"));
}

// The name and the path of each folder from the root down to `path`.
export function ancestors(path) {
  const names = path.split("/").filter(Boolean);
  return [
    ["/", "/"],
    ...names.map((name, index) => [shown(name), `/${names.slice(0, index + 1).join("/")}`]),
  ];
}
