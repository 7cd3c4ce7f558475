import { h } from "../dom.js";

/** `entries` are [label, value] pairs. A pair without a value is omitted. */
export const renderPropertyList = (entries) =>
  h(
    "dl.properties",
    entries.map(([label, value]) => value && [h("dt", label), h("dd", value)]),
  );
