import { renderNotice } from "./elements.js";

/** Return a warning if `engine` is the built-in one, and otherwise false. */
export const renderEngineNotice = (engine) =>
  engine === "builtin" &&
  renderNotice(
    "warn",
    "The built-in engine is answering. It makes several times the errors of the pretrained model, so it refuses " +
      "more genuine callers. The manual's deployment page shows how to install that model without internet access.",
  );
