import { html } from "../lib/preact.js";

// Strokes on a grid of 16 by 16.
const PATHS = {
  sandboxes: "M8 1.5l6 3.2v6.6L8 14.5l-6-3.2V4.7zM2 4.7L8 8l6-3.3M8 8v6.5",
  templates: "M8 2l6.5 3.3L8 8.6 1.5 5.3zM1.5 8.2L8 11.5l6.5-3.3M1.5 11L8 14.3l6.5-3.3",
  snapshots: "M1.5 4.5h3l1-2h5l1 2h3v9h-13zM10.5 8.7a2.5 2.5 0 11-5 0 2.5 2.5 0 015 0",
  volumes: "M13.5 4a5.5 2 0 11-11 0 5.5 2 0 0111 0v8a5.5 2 0 01-11 0V4M2.5 8a5.5 2 0 0011 0",
  usage: "M3 13.5v-5M8 13.5v-11M13 13.5v-8",
  keys: "M8 10.5a3 3 0 11-6 0 3 3 0 016 0M7.2 8.3L13.5 2M11.3 4.2l2.2 2.2",
  workers: "M2 2.5h12v4.5H2zM2 9h12v4.5H2zM4.5 4.75h.5M4.5 11.25h.5",
  good: "M3 8.5l3.5 3.5L13 4.5",
  bad: "M4 4l8 8M12 4l-8 8",
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  busy: "M8 2.5A5.5 5.5 0 112.5 8",
  neutral: "M9.5 8a1.5 1.5 0 11-3 0 1.5 1.5 0 013 0",
  folder: "M1.5 3h5L8 5h6.5v8h-13z",
  file: "M3.5 1.5h6l3 3v10h-9zM9.5 1.5v3h3",
  symlink: "M3 13c0-5 3-7 10-7M10 3l3 3-3 3",
};

export const Icon = ({ name }) => html`
  <svg class="icon icon-${name}" viewBox="0 0 16 16" aria-hidden="true">
    <path d=${PATHS[name] ?? PATHS.neutral} />
  </svg>
`;
