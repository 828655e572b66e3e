import { signIn, signOutReason } from "../api/session.js";
import { html, useEffect } from "../lib/preact.js";
import { Field, Form } from "../ui/form.js";

export function SignInPage() {
  const reason = signOutReason.use();
  useEffect(() => {
    document.title = "Sign in · Sandlot";
    document.querySelector("[name=key]").focus();
  }, []);
  const submit = async ({ key = "" }) => {
    // People paste the whole line that `sandlot env` prints.
    const bare = key.match(/SANDLOT_API_KEY=['"]?([\w-]+)/)?.[1] ?? key;
    if (!/^[\w-]+$/.test(bare)) throw new Error("That is not an API key.");
    signIn(bare);
  };
  const hint = html`<code>sandlot env</code> prints it. It stays in this tab.`;
  return html`
    <main class="sign-in">
      <h1 class="brand"><img src="console/icon.svg" alt="" />Sandlot</h1>
      <div class="card padded">
        <${Form} action="Sign in" submit=${submit}>
          <${Field} label="API key" name="key" type="password" required hint=${hint} />
          ${reason && html`<p class="form-error" role="alert">${reason}</p>`}
        <//>
      </div>
    </main>
  `;
}
