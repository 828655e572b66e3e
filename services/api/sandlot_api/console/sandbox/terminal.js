// The terminal's tab. A shell starts only on a click, because it wakes the sandbox and keeps it
// awake.

import { html, useEffect, useRef, useState } from "../lib/preact.js";
import { Button, Empty } from "../ui/basics.js";
import { wake } from "./actions.js";
import { hasShell, Shell } from "./shell.js";

// Those that a phone's keyboard lacks.
const KEYS = {
  Esc: "\x1b",
  Tab: "\t",
  "Ctrl+C": "\x03",
  "Ctrl+D": "\x04",
  "↑": "\x1b[A",
  "↓": "\x1b[B",
};

export function Terminal({ box }) {
  const [{ state, why }, setStatus] = useState({ state: "unopened" });
  const [screen, bar, shell] = [useRef(), useRef(), useRef()];
  useEffect(() => () => shell.current?.dispose(), []);
  useEffect(() => {
    // A key press or a new size would otherwise wake it.
    if (box.state !== "running" && state === "attached")
      shell.current.detach(`The sandbox is ${box.state}.`);
  }, [box.state]);
  useEffect(() => {
    if (state === "attached") screen.current.scrollIntoView({ block: "nearest" });
  }, [state]);
  const connect = async () => {
    const leave = () => bar.current.querySelector("button").focus();
    shell.current ??= new Shell(box.id, screen.current, setStatus, leave);
    await shell.current.connect();
  };
  const verb = hasShell(box.id) ? "reconnect" : "start a shell";
  const buttons = {
    running: [hasShell(box.id) ? "Reconnect" : "Start a shell", connect],
    suspended: box.auto_wake ? [`Wake it and ${verb}`, connect] : ["Wake it", () => wake(box)],
    paused: ["Wake it", () => wake(box)],
  };
  const [label, act] =
    state === "attached"
      ? ["End the shell", () => shell.current.end()]
      : (buttons[box.state] ?? []);
  const status =
    { connecting: "Connecting…", attached: "Connected. Press Ctrl+. to leave the terminal." }[
      state
    ] ?? why;
  return html`
    <div class="toolbar" ref=${bar}>
      ${
        label &&
        html`
          <${Button}
            class=${state === "attached" ? "" : "primary"}
            isEnabled=${state !== "connecting"}
            act=${act}
          >
            ${label}
          <//>
        `
      }
      <span class="faint" role="status">${status}</span>
    </div>
    ${
      state === "unopened" &&
      html`
        <div class="card">
          <${Empty}>
            ${label && "A shell keeps the sandbox awake while you use it."}
            ${!label && `A sandbox that is ${box.state} has no terminal.`}
          <//>
        </div>
      `
    }
    <div class="screen ${state}" hidden=${state === "unopened"}><div ref=${screen} /></div>
    ${
      state === "attached" &&
      html`
        <div class="touch-keys">
          ${Object.entries(KEYS).map(
            ([name, text]) => html`
              <button class="small" onClick=${() => shell.current.type(text)}>${name}</button>
            `,
          )}
        </div>
      `
    }
  `;
}
