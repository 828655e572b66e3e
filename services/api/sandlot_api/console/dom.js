// Builds elements. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export const tinted = (kind, text = kind) => element("span", { class: kind }, text);

export const row = (cells, tag = "td") => element("tr", {}, ...cells.map((each) => element(tag, {}, each)));

export function table(headings, rows, whenEmpty) {
  if (!rows.length) return element("p", { class: "faint" }, whenEmpty);
  return element("table", {}, row(headings, "th"), ...rows.map((cells) => row(cells)));
}

export function describe(value) {
  if (value === null || typeof value !== "object") return String(value ?? "");
  if (Array.isArray(value)) return value.map(describe).join(",");
  return Object.entries(value)
    .map(([key, item]) => [key, describe(item)])
    .filter(([, text]) => text)
    .map(([key, text]) => `${key}=${text}`)
    .join(" ");
}

export function complain(error) {
  if (error?.name === "AbortError") return;
  byId("trouble").textContent = error?.message ?? "";
  byId("trouble").hidden = !error;
}
