import { buildPath, deleteResource, getJson, postJson } from "../api.js";
import { renderArrayTable } from "../components/array-table.js";
import { renderAsync, renderForm } from "../components/async-state.js";
import { renderDialogButton } from "../components/dialog.js";
import {
  renderBadge,
  renderCard,
  renderCheckbox,
  renderField,
  renderHeading,
  renderName,
} from "../components/elements.js";
import { readName, renderHintedField, renderNameInput, renderSelect, showSecret } from "../components/form-controls.js";
import { h } from "../dom.js";
import { formatDateTime, formatDecimal } from "../format.js";

const COLUMNS = ["Name", "Scopes", "Groups", "Requests a minute", "Created", "State"];
const DEFAULT_REQUEST_LIMIT = 6000;
const SCOPE_LABELS = {
  identify: "Identify and verify callers",
  enrol: "Enroll and list speakers",
  analyst: "Read and mark decision records, and work on cases",
  metrics: "Read metrics",
  admin: "Everything, including settings and erasure",
};

export function renderKeysPage({ group }) {
  const keyList = renderAsync(loadKeys);
  const secretContainer = h("div.async-container");

  async function loadKeys() {
    const keys = (await getJson("keys")).keys.reverse();
    const emptyMessage = "There is only the admin key. Give each program a key of its own.";
    return renderArrayTable("Keys", COLUMNS, keys, buildRow, emptyMessage);
  }

  const buildRow = (key) => [
    renderName(key.name),
    h(
      "span.badges",
      [...key.scopes, ...(key.scores ? ["scores"] : [])].map((scope) => renderBadge("plain", scope)),
    ),
    key.groups?.map((name, index) => [index > 0 && ", ", renderName(name)]) ?? "All",
    key.calls_per_minute ? formatDecimal(key.calls_per_minute) : "No limit",
    formatDateTime(key.created_at),
    key.revoked_at ? renderBadge("bad", "Revoked") : renderRevokeButton(key),
  ];

  function renderRevokeButton({ id, name, created_at: createdAt }) {
    const options = {
      title: "Revoke this key?",
      target: { Key: name, Created: formatDateTime(createdAt) },
      body: h("p", "Whatever uses it stops working within a second. This cannot be undone."),
      confirmLabel: "Revoke",
    };
    return renderDialogButton("Revoke…", options, async () => {
      await deleteResource(buildPath`keys/${id}`);
      keyList.loadContent(loadKeys, null);
    });
  }

  async function createKey(fields) {
    const scopes = fields.getAll("scope");
    if (!scopes.length) throw new Error("Choose at least one thing that the key may do.");
    const { key } = await postJson("keys", {
      name: readName(fields, "name"),
      scopes: scopes.includes("admin") ? ["admin"] : scopes,
      groups: fields.get("groups") ? [group] : null,
      scores: fields.has("scores"),
      calls_per_minute: Number(fields.get("limit")) || null,
    });
    form.reset();
    showSecret(secretContainer, "Copy the new key now. It is shown only once.", key);
    keyList.loadContent(loadKeys, null);
  }

  const limitInput = h("input", { type: "number", name: "limit", min: 1, max: 1e7, value: DEFAULT_REQUEST_LIMIT });
  const form = renderForm(
    createKey,
    h(
      "div.setting-grid",
      renderHintedField("Who will hold it", renderNameInput("name"), "A program's name, for the audit log."),
      renderField("Groups", renderSelect({ name: "groups" }, { one: `Only ${group}`, "": "All groups" })),
      renderHintedField("Requests a minute", limitInput, "Leave it empty for no limit."),
    ),
    h(
      "fieldset",
      h("legend", "It may"),
      Object.entries(SCOPE_LABELS).map(([value, label]) =>
        renderCheckbox(label, { name: "scope", value, checked: value === "identify" }),
      ),
      renderCheckbox("See candidates and scores, which can guide a forger", { name: "scores" }),
    ),
    h("button.primary", "Create the key"),
  );
  return [
    renderHeading("Keys", "Give each program its own API key, with only the scopes that it needs."),
    renderCard("Issued keys", keyList),
    renderCard("New key", form, secretContainer),
  ];
}
