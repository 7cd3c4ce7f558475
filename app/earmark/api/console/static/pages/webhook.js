import { buildPath, deleteResource, getJson, ignoreErrorCode, putJson } from "../api.js";
import { renderForm } from "../components/async-state.js";
import { renderDialogButton } from "../components/dialog.js";
import { renderBadge, renderCard, renderEmptyState, renderHeading, renderName } from "../components/elements.js";
import { renderHintedField, showSecret } from "../components/form-controls.js";
import { renderGroupView } from "../components/group-view.js";
import { renderPolledView } from "../components/polled-view.js";
import { renderPropertyList } from "../components/property-list.js";
import { h, setChildren } from "../dom.js";
import { formatDateTime, formatDecimal } from "../format.js";

export function renderWebhookPage({ group, signal }) {
  const subtitle = ["Sends your server the live results and cases of the group ", renderName(group), "."];
  return [renderHeading("Webhook", subtitle), renderGroupView(group, () => renderWebhook(group, signal))];
}

function renderWebhook(group, signal) {
  const path = buildPath`groups/${group}/webhook`;
  const secretContainer = h("div.async-container");
  const load = (pollSignal) => getJson(path, {}, { signal: pollSignal }).catch(ignoreErrorCode("webhook_not_found"));
  const view = renderPolledView({ load, render: renderState, signal });

  async function saveWebhook(url) {
    const { secret } = await putJson(path, { url });
    view.refresh();
    // A closing dialog returns the focus to its button, so the secret takes it afterwards.
    setTimeout(() => showSecret(secretContainer, "Copy the signing secret now. It is shown only once.", secret));
  }

  async function deleteWebhook() {
    await deleteResource(path);
    setChildren(secretContainer);
    view.refresh();
  }

  function renderState(webhook, { isStale }) {
    if (!webhook) return renderEmptyState("This group has no webhook.");
    const target = { Address: webhook.url, Group: group };
    const rotation = {
      title: "Replace the signing secret?",
      target,
      body: h("p", "The old secret stays valid for 24 hours. Pending deliveries are retried at once."),
      confirmLabel: "Replace",
      variant: "primary",
    };
    const removal = {
      title: "Remove the webhook?",
      target,
      body: h("p", "Its pending deliveries are discarded, and its secrets become invalid."),
      confirmLabel: "Remove",
    };
    return [
      renderPropertyList([
        ["Address", renderName(webhook.url)],
        ["State", isStale ? renderBadge("plain", "Unknown") : renderDeliveryState(webhook)],
        ["Pending deliveries", formatDecimal(webhook.pending)],
        ["Last error", webhook.last_error && renderName(webhook.last_error)],
      ]),
      h(
        "div.actions",
        renderDialogButton("Replace the secret…", rotation, () => saveWebhook(webhook.url)),
        renderDialogButton("Remove…", removal, deleteWebhook),
      ),
    ];
  }

  const addressField = renderHintedField(
    "Address",
    h("input", { name: "url", required: true, inputmode: "url", placeholder: "https://crm.example.com/earmark" }),
    "A group has one webhook. Saving replaces its address, enables it and generates a new signing secret.",
  );
  const form = renderForm(
    (fields) => saveWebhook(fields.get("url").trim()),
    addressField,
    h("button.primary", "Save the address"),
  );
  return [secretContainer, renderCard("Deliveries", view), renderCard("Set the address", form)];
}

function renderDeliveryState({ disabled_at: disabledAt, last_error: lastError }) {
  if (!disabledAt) return lastError ? renderBadge("warn", "Failing") : renderBadge("good", "Enabled");
  return [renderBadge("bad", "Disabled"), ` The receiver answered 410 Gone on ${formatDateTime(disabledAt)}.`];
}
