// The address after `#`, such as `#/sandboxes/ID/files?path=/tmp`.

import { store } from "./store.js";

export const route = store(read());
addEventListener("hashchange", () => route.set(read()));

function read() {
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  // A part goes into the API's paths as it is, so one that is no name or id must match nothing.
  const parts = path
    .split("/")
    .filter(Boolean)
    .map((each) => (/^\w[\w.-]*$/.test(each) ? each : "-"));
  // `#NAME` is short for that sandbox's page.
  if (path && !path.startsWith("/")) parts.unshift("sandboxes");
  return { parts, query: Object.fromEntries(new URLSearchParams(search)) };
}

export function link(parts, query = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#/${parts.filter(Boolean).join("/")}${search && `?${search.replaceAll("%2F", "/")}`}`;
}

// The present address, with some of its query changed.
export const linkHere = (changes) => link(route.get().parts, { ...route.get().query, ...changes });

export const go = (address) => location.assign(address);

// Leaves no entry in the browser's history.
export const replace = (address) => location.replace(address);
