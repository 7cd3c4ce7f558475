import { buildPath, deleteResource } from "../api.js";
import { h } from "../dom.js";
import { renderDialogButton } from "./dialog.js";

/** A button that ends the lockout of `speaker` after a confirmation, and then calls `onUnlock`. */
export function renderUnlockButton(group, speaker, onUnlock) {
  const dialogOptions = {
    title: "Unlock this speaker?",
    target: { Speaker: speaker, Group: group },
    body: h("p", "This resets the count of failures. If an impostor made them, they can try again at once."),
    confirmLabel: "Unlock",
    variant: "primary",
  };
  const unlockSpeaker = () => deleteResource(buildPath`groups/${group}/speakers/${speaker}/throttle`).then(onUnlock);
  return Object.assign(renderDialogButton("Unlock…", dialogOptions, unlockSpeaker), { ariaLabel: `Unlock ${speaker}` });
}
