import { sendRequest, storeApiKey } from "../api.js";
import { renderForm } from "../components/async-state.js";
import { renderField, renderLogo, renderNotice } from "../components/elements.js";
import { h } from "../dom.js";
import { renderStaffSignIn } from "../staff-sign-in.js";

export function renderSignInPage(onSignedIn, reason) {
  const keyInput = h("input", { type: "password", required: true, autocomplete: "off" });
  const invalidKeyMessage = "That key is not accepted. Check that you copied all of it.";

  async function submitKey() {
    // Accept the whole line that the server prints at startup.
    const key = keyInput.value.trim().replace(/^(export )?EARMARK_API_KEY=/, "");
    if (/[^ -~]/.test(key)) throw new Error(invalidKeyMessage);
    await sendRequest("GET", "key", { key }).catch((error) => {
      throw error.status === 401 ? new Error(invalidKeyMessage) : error;
    });
    storeApiKey(key);
    await onSignedIn();
  }

  return h(
    "main.standalone",
    renderLogo(),
    h("h1", "Know who is speaking"),
    reason && renderNotice("warn", reason),
    renderStaffSignIn(),
    h("p.muted", "Paste the key that ", h("code", "earmark serve"), " showed at its first start, or any other key."),
    renderForm(submitKey, renderField("API key", keyInput), h("button.primary", "Open the console")),
    h("p.hint", "The key is kept in this tab only, until you close it or sign out."),
  );
}
