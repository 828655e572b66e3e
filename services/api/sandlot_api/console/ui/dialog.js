// One modal dialog at a time. What it shows is fixed when it opens, so it acts on what it names.

import { sentence } from "../api/errors.js";
import { apiKey } from "../api/session.js";
import { html, useLayoutEffect, useRef } from "../lib/preact.js";
import { route } from "../lib/route.js";
import { store } from "../lib/store.js";
import { Form } from "./form.js";
import { notify } from "./notices.js";

const shown = store(null);
let lastId = 0;
route.subscribe(() => shown.set(null));
apiKey.subscribe(() => shown.set(null));

// `content` gets the function that closes the dialog.
export function openDialog(title, content, { isWide } = {}) {
  const id = ++lastId;
  const close = () => shown.get()?.id === id && shown.set(null);
  shown.set({ id, title, isWide, close, body: content(close) });
}

// A dialog with a form. It stays open, with the error, if `submit` fails.
export function ask({ title, body, action, isDanger, submit }) {
  openDialog(title, (close) => {
    const submitAndClose = async (values) => {
      try {
        await submit(values);
      } catch (error) {
        if (shown.get()?.close === close) throw error;
        // The user has closed the dialog meanwhile.
        notify({ tone: "bad", title: sentence(error) });
      }
      close();
    };
    return html`
      <${Form} action=${action} isDanger=${isDanger} submit=${submitAndClose} onCancel=${close}>
        ${body}
      <//>
    `;
  });
}

export function Dialogs() {
  const dialog = shown.use();
  return dialog && html`<${Dialog} key=${dialog.id} ...${dialog} />`;
}

function Dialog({ title, isWide, close, body }) {
  const node = useRef();
  useLayoutEffect(() => {
    const dialog = node.current;
    dialog.showModal();
    // Closing it gives the focus back to where it was.
    return () => dialog.close();
  }, []);
  return html`
    <dialog
      ref=${node}
      class=${isWide ? "wide" : ""}
      aria-labelledby="dialog-title"
      onClose=${close}
    >
      <h2 id="dialog-title">${title}</h2>
      ${body}
    </dialog>
  `;
}
