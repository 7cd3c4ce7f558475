import { h } from "../dom.js";
import { renderBadge, renderName } from "./elements.js";

const TYPE_LABELS = { admin: "Built-in key", key: "API key", person: "Person", system: "Earmark" };

/** The type comes from how the request was authenticated, so no name can imitate another type. */
export const renderActor = (name, type) =>
  h("span.badges", name && renderName(name), renderBadge("plain", TYPE_LABELS[type]));
