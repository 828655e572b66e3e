// Forms, and their fields. A field's `name` is the API's, so that a refusal can point at it.

import { sentence } from "../api/errors.js";
import { html, useId, useRef, useState } from "../lib/preact.js";

// `submit` gets the fields that are not empty. It must lead away from the form, which takes nothing
// more after it.
export function Form({ submit, action, isDanger, onCancel, children }) {
  const [state, setState] = useState({});
  const isSent = useRef(false);
  const onSubmit = async (event) => {
    event.preventDefault();
    if (isSent.current) return;
    isSent.current = true;
    setState({ isBusy: true });
    const form = event.target;
    const values = [...new FormData(form)]
      .map(([name, text]) => [name, text.trim()])
      .filter(([, text]) => text);
    try {
      await submit(Object.fromEntries(values));
    } catch (error) {
      isSent.current = false;
      setState({ error: pointAt(form, error) });
    }
  };
  // The second click of a double click may land on a dialog that the first has opened.
  const ignoreSecondClick = (event) => event.detail > 1 && event.preventDefault();
  return html`
    <form class="form" onSubmit=${onSubmit}>
      ${children}
      ${state.error && html`<p class="form-error" role="alert">${state.error}</p>`}
      <div class="actions">
        ${onCancel && html`<button type="button" onClick=${onCancel}>Cancel</button>`}
        <button
          class=${isDanger ? "danger" : "primary"}
          aria-disabled=${Boolean(state.isBusy)}
          onClick=${ignoreSecondClick}
        >
          ${action}
        </button>
      </div>
    </form>
  `;
}

// Focuses the field that an error begins with, and returns the error with that field's label.
function pointAt(form, error) {
  const [, name, why] = error.message.match(/^(\w+)[^\s:]*: (.*)/s) ?? [];
  const field = name && form.querySelector(`[name=${CSS.escape(name)}]`);
  if (!field?.labels?.length) return sentence(error);
  field.closest("details")?.setAttribute("open", "");
  field.focus();
  return sentence({ message: `${field.labels[0].textContent}: ${why}` });
}

// An input, or with `as` another control.
export function Field({ label, hint, as = "input", children, ...attributes }) {
  const id = useId();
  const typed =
    as === "select" ? {} : { autocomplete: "off", autocapitalize: "off", spellcheck: false };
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      <${as} id=${id} aria-describedby=${hint && `${id}-hint`} ...${typed} ...${attributes}>
        ${children}
      <//>
      ${hint && html`<small id="${id}-hint">${hint}</small>`}
    </div>
  `;
}

const option = ([value, text]) => html`<option key=${value} value=${value}>${text}</option>`;

// `options` maps each value to its label.
export const Select = ({ options, ...rest }) => html`
  <${Field} as="select" ...${rest}>${Object.entries(options).map(option)}<//>
`;

export const Check = ({ label, ...attributes }) => html`
  <label class="check"><input type="checkbox" ...${attributes} />${label}</label>
`;

const NAME_RULE = "Letters, digits, _, . and -, beginning with a letter or a digit.";

export const NameField = (attributes) => html`
  <${Field}
    label="Name"
    name="name"
    maxlength="63"
    pattern=${" *[a-zA-Z0-9][a-zA-Z0-9_.\\-]* *"}
    title=${NAME_RULE}
    ...${attributes}
  />
`;

export const numberIn = (text, unit = 1) => text && Number(text) * unit;

// Lines of KEY=VALUE. An error names only the line's number, because a value may be a secret.
export function pairsIn(name, text = "") {
  const lines = text.split("\n").map((line, index) => [line.trimStart(), index + 1]);
  const pairs = lines
    .filter(([line]) => line)
    .map(([line, number]) => {
      const at = line.indexOf("=");
      if (at < 1) throw new Error(`${name}: line ${number} is not of the form KEY=VALUE`);
      return [line.slice(0, at).trim(), line.slice(at + 1)];
    });
  return Object.fromEntries(pairs);
}
