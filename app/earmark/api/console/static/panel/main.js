// Entry point of the embeddable agent panel. The token stays in memory, and is removed from the URL at once.

import { h, setChildren } from "../dom.js";
import { renderCallPanel } from "./call-panel.js";

let controller = new AbortController();

function openPanel() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", location.pathname);
  controller.abort();
  controller = new AbortController();
  const heading = h("h1.visually-hidden", "Caller verification");
  setChildren(document.body, h("main", heading, renderCallPanel(token, controller.signal)));
}

addEventListener("hashchange", openPanel); // the embedding page switches to the next call
openPanel();
