import { h } from "../dom.js";
import { renderForm } from "./async-state.js";
import { renderPropertyList } from "./property-list.js";

/**
 * Opens a modal confirmation dialog, which any navigation closes. If `onConfirm` throws, the dialog stays open and shows
 * the error. `target` names what the action applies to, as values by label: {Speaker: "ana", Group: "customers"}.
 */
export function openDialog(
  { title, target, body, confirmLabel, cancelLabel = "Cancel", variant = "danger", onCancel },
  onConfirm,
) {
  const cancelButton = h("button", { type: "button", onclick: () => dialog.close() }, cancelLabel);
  const handleSubmit = async (fields) => {
    await onConfirm(fields);
    dialog.close("confirmed");
  };
  const handleClose = () => {
    dialog.remove();
    if (!dialog.returnValue) onCancel?.();
  };
  const dialog = h(
    "dialog",
    { "aria-labelledby": "dialog-title", onclose: handleClose },
    renderForm(
      handleSubmit,
      h("h2", { id: "dialog-title" }, title),
      target && renderTarget(target),
      body,
      h("div.actions", cancelButton, h(`button.${variant}`, confirmLabel)),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}

const renderTarget = (valuesByLabel) =>
  renderPropertyList(Object.entries(valuesByLabel).map(([label, value]) => [label, value && h("bdi", value)]));

/** Closes every dialog without calling its `onConfirm` or `onCancel`. */
export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close("dismissed");
}

/** A button that opens a dialog. It looks destructive unless `dialogOptions.variant` is "primary". */
export const renderDialogButton = (label, dialogOptions, onConfirm) =>
  h(
    dialogOptions.variant === "primary" ? "button" : "button.destructive",
    { type: "button", onclick: () => openDialog(dialogOptions, onConfirm) },
    label,
  );
