// Decorative line icons, on a grid of 24 units.

import { h } from "../dom.js";

const CIRCLE = "M12 3a9 9 0 1 0 0 18a9 9 0 0 0 0-18";
const PATHS = {
  alert: "M12 4 2.5 20h19zM12 10v4.5M12 17.2v.1",
  check: `${CIRCLE}M8 12.3l2.8 2.8L16 9.5`,
  clock: `${CIRCLE}M12 7.5V12l3 2`,
  cross: `${CIRCLE}M9 9l6 6M15 9l-6 6`,
  lock: "M5.5 11h13v9h-13zM8.5 11V7.5a3.5 3.5 0 0 1 7 0V11",
  person: "M12 4a4 4 0 1 0 0 8a4 4 0 0 0 0-8M4.5 20.5c1-7 14-7 15 0",
  waveform: "M4 10.5v3M8 7v10M12 3.5v17M16 8v8M20 10.5v3",
};

export const renderIcon = (name) =>
  h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
