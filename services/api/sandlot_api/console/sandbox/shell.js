// A login shell in a sandbox, connected to an emulator. It outlives its connection, so a tab can
// return to it.

import { change } from "../api/changes.js";
import { openSocket } from "../api/client.js";
import { ApiError, sentence } from "../api/errors.js";
import { words } from "../lib/format.js";

// An open connection keeps the sandbox awake, so a forgotten one is closed.
const QUIET_MINUTES = 10;
const CONNECT_TIMEOUT_MS = 120_000;
const MAX_MESSAGE_BYTES = 64 * 1024;
// A WebSocket cannot be slowed down, so output is skipped while the emulator is this far behind.
const MAX_UNDRAWN_BYTES = 8 * 2 ** 20;
const SKIPPED = "\r\n\x1b[0;7m Some output is skipped here. \x1b[0m\r\n";
const SIGHUP = 1;

const itemOf = (sandboxId) => `shell-${sandboxId}`;
export const hasShell = (sandboxId) => sessionStorage.getItem(itemOf(sandboxId)) !== null;

export class Shell {
  #emulator;
  #socket;
  #timer;
  #isDisposed = false;
  // The command's id, and how much of its output this tab has seen, also before a reload.
  #saved;
  #offset = 0;
  #undrawnBytes = 0;
  #isSkipping = false;
  #isReplaying = false;

  // `onStatus` gets a `state` (connecting, attached or detached), and with the last `why`.
  constructor(sandboxId, node, onStatus, onLeave) {
    Object.assign(this, {
      item: itemOf(sandboxId),
      path: `sandboxes/${sandboxId}/commands`,
      node,
      onStatus,
      onLeave,
    });
    this.#saved = JSON.parse(sessionStorage.getItem(this.item));
  }

  async connect() {
    this.onStatus({ state: "connecting" });
    try {
      this.#emulator ??= await this.#openEmulator();
      if (!this.#saved) await this.#start();
      if (this.#isDisposed) this.dispose();
      else this.#attach();
    } catch (error) {
      this.detach(
        error instanceof ApiError ? sentence(error) : "The terminal did not load. Reload the page.",
      );
    }
  }

  detach(why) {
    clearTimeout(this.#timer);
    if (this.#socket) this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket?.close();
    this.#socket = null;
    this.onStatus({ state: "detached", why });
  }

  end() {
    return change("POST", `${this.path}/${this.#saved.id}/signal`, { body: { signal: SIGHUP } });
  }

  type(text) {
    this.#emulator.input(text);
    this.#emulator.focus();
  }

  dispose() {
    this.#isDisposed = true;
    this.detach();
    this.#emulator?.dispose();
  }

  async #openEmulator() {
    const { openEmulator } = await import("./emulator.js");
    const emulator = openEmulator(this.node, this.onLeave);
    emulator.onData((text) => this.#sendKeys(new TextEncoder().encode(text)));
    emulator.onBinary((text) =>
      this.#sendKeys(Uint8Array.from(text, (each) => each.charCodeAt(0))),
    );
    emulator.onResize(() => this.#send(JSON.stringify(this.#size)));
    return emulator;
  }

  get #size() {
    return { columns: this.#emulator.cols, rows: this.#emulator.rows };
  }

  async #start() {
    const { id } = await change("POST", this.path, {
      body: { pty: this.#size },
      timeoutMs: CONNECT_TIMEOUT_MS,
    });
    this.#emulator.reset();
    this.#offset = 0;
    this.#saved = { id, seen: 0 };
    this.#advance(0);
  }

  #attach() {
    this.#isReplaying = this.#offset < this.#saved.seen;
    this.#socket = openSocket(`${this.path}/${this.#saved.id}/terminal`, { offset: this.#offset });
    this.#socket.onmessage = ({ data }) =>
      typeof data === "string" ? this.#handle(JSON.parse(data)) : this.#draw(data);
    this.#socket.onclose = () => this.detach("The connection was lost.");
    this.#timer = setTimeout(() => this.detach("Sandlot is not answering."), CONNECT_TIMEOUT_MS);
  }

  #handle(message) {
    if (message.type === "attached") {
      this.onStatus({ state: "attached" });
      this.#send(JSON.stringify(this.#size));
      this.#emulator.focus();
    } else if (message.type === "gap") {
      this.#advance(message.size_bytes);
      this.#write(SKIPPED);
    } else if (message.type === "exit") {
      this.#forget(
        `The shell has ended${message.outcome === "exited" ? "" : `: ${words(message.outcome)}`}.`,
      );
    } else if ([400, 404].includes(message.status)) {
      // The guest has forgotten the command, or was rolled back to before the output that this tab
      // has seen.
      this.#forget("That shell is gone.");
    } else {
      this.detach(sentence(new ApiError(message)));
    }
  }

  #forget(why) {
    this.#saved = null;
    sessionStorage.removeItem(this.item);
    this.detach(why);
  }

  #draw(data) {
    this.#advance(data.byteLength);
    const wasSkipping = this.#isSkipping;
    this.#isSkipping = this.#undrawnBytes > MAX_UNDRAWN_BYTES;
    if (!this.#isSkipping) this.#write(new Uint8Array(data));
    else if (!wasSkipping) this.#write(SKIPPED);
    this.#restartTimer();
  }

  #write(data) {
    const endsReplay = this.#offset >= this.#saved.seen;
    this.#undrawnBytes += data.length;
    this.#emulator.write(data, () => {
      this.#undrawnBytes -= data.length;
      if (endsReplay) this.#isReplaying = false;
    });
  }

  #advance(size) {
    this.#offset += size;
    this.#saved.seen = Math.max(this.#saved.seen, this.#offset);
    sessionStorage.setItem(this.item, JSON.stringify(this.#saved));
  }

  #sendKeys(keys) {
    // Old output can hold questions to the terminal, whose answers would now be typed at the
    // prompt.
    if (this.#isReplaying) return;
    for (let at = 0; at < keys.length; at += MAX_MESSAGE_BYTES)
      this.#send(keys.subarray(at, at + MAX_MESSAGE_BYTES));
  }

  #send(message) {
    if (this.#socket?.readyState !== WebSocket.OPEN) return;
    this.#socket.send(message);
    this.#restartTimer();
  }

  #restartTimer() {
    clearTimeout(this.#timer);
    const why = `Disconnected after ${QUIET_MINUTES} quiet minutes. The shell goes on.`;
    this.#timer = setTimeout(() => this.detach(why), QUIET_MINUTES * 60_000);
  }
}
