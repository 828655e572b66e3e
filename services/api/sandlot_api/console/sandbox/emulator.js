// xterm.js, which is loaded only when a terminal opens.

import { FitAddon } from "../vendor/addon-fit/addon-fit.mjs";
import { Terminal } from "../vendor/xterm/xterm.mjs";

// xterm.js makes <style> elements and sets the attribute `style` of spans. The content security
// policy forbids both, but allows the same styles through the CSS object model, so these two
// patches send them that way.
class AdoptedStyle extends HTMLElement {
  #sheet = new CSSStyleSheet();

  set textContent(rules) {
    this.#sheet.replaceSync(rules);
  }

  connectedCallback() {
    document.adoptedStyleSheets.push(this.#sheet);
  }

  disconnectedCallback() {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter(
      (each) => each !== this.#sheet,
    );
  }
}
customElements.define("adopted-style", AdoptedStyle);

document.createElement = (tag, options) => {
  return Document.prototype.createElement.call(
    document,
    tag === "style" ? "adopted-style" : tag,
    options,
  );
};

HTMLSpanElement.prototype.setAttribute = function (name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
};

// The terminal fills `node`. It takes Tab and Escape for itself, so Ctrl+. calls `onLeave`.
export function openEmulator(node, onLeave) {
  const style = getComputedStyle(node);
  const terminal = new Terminal({
    fontFamily: style.fontFamily,
    fontSize: 13,
    scrollback: 10_000,
    theme: { background: style.backgroundColor, foreground: style.color },
  });
  const fitter = new FitAddon();
  terminal.loadAddon(fitter);
  terminal.open(node);
  terminal.attachCustomKeyEventHandler((event) => {
    const leaves = event.ctrlKey && event.key === ".";
    if (leaves) onLeave();
    return !leaves;
  });
  // Behind another tab it has no size, and keeps the last one.
  const fit = () => node.offsetWidth && fitter.fit();
  new ResizeObserver(fit).observe(node);
  fit();
  return terminal;
}
