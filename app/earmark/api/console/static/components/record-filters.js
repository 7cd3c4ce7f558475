// The filters of decision records. Their names in the page's URL are the API's, apart from `period`.

import { h } from "../dom.js";
import { formatIdentifier } from "../format.js";
import { renderField, renderHint } from "./elements.js";
import { renderFilterForm, renderSearchInput, renderSelect } from "./form-controls.js";

const MS_PER_MINUTE = 60_000;
const MS_PER_DAY = 86_400_000;
const DEFAULT_PERIOD = "7d";
const PERIODS = { "1d": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days", all: "Any time", custom: "Custom…" };
const REASONS = [
  ...["more_speech", "close_speakers", "wrong_phrase", "no_majority", "several_voices", "voice_changed", "replay"],
  ...["synthetic_speech", "on_watchlist", "watchlist_unchecked", "not_enrolled", "opted_out"],
];
const YES_OR_NO = { true: "Yes", false: "No" };

export const OPERATION_LABELS = {
  verify: "Verification",
  identify: "Identification",
  stream: "Live call",
  fuse: "Fusion",
  diarize: "Conversation",
};
export const MARK_LABELS = { fraud: "Fraud", genuine: "Genuine" };

// Each select's label and options, by filter.
const MAIN_SELECTS = {
  decision: ["Decision", { match: "Match", unknown: "No match", inconclusive: "Inconclusive" }],
  mark: ["Mark", { ...MARK_LABELS, none: "Unmarked" }],
};
const OTHER_SELECTS = {
  operation: ["Operation", OPERATION_LABELS],
  reason: ["Reason", Object.fromEntries(REASONS.map((reason) => [reason, formatIdentifier(reason)]))],
  verification: ["Claimed an identity", YES_OR_NO],
  watchlist_hit: ["Watchlist hit", YES_OR_NO],
  replay: ["Replay", YES_OR_NO],
  synthetic: ["Synthetic speech", YES_OR_NO],
};

/** Returns a time as the value of a `datetime-local` input, or null if it is not a time. */
function formatLocalTime(text) {
  const date = new Date(text);
  return date.getTime() ? new Date(date - date.getTimezoneOffset() * MS_PER_MINUTE).toISOString().slice(0, 16) : null;
}

function buildQuery({ period, since, until, superseded, ...filters }) {
  const toUtc = (localTime) => localTime && new Date(localTime).toISOString();
  const days = Number.parseInt(period);
  const range = period === "custom" ? { since: toUtc(since), until: toUtc(until) } : {};
  if (days) range.since = new Date(Date.now() - days * MS_PER_DAY).toISOString();
  return { ...filters, ...range, superseded: superseded === "true" };
}

/** Calls `onChange` with the API's query, now and after each edit. `params` are the URL's parameters. */
export function renderRecordFilters(params, onChange) {
  const renderSelects = (selects) =>
    Object.entries(selects).map(([name, [label, options]]) =>
      renderField(label, renderSelect({ name }, { "": "Any", ...options }, params[name])),
    );
  const renderTimeField = (name, label) => {
    const value = formatLocalTime(params[name]);
    return renderField(label, h("input", { type: "datetime-local", name, value, max: "2999-12-31T23:59" }));
  };
  const timeFields = [renderTimeField("since", "From"), renderTimeField("until", "Until")];
  const isLookup = params.speaker || params.search || params.reference;
  const impliedPeriod = params.since || params.until ? "custom" : isLookup ? "all" : DEFAULT_PERIOD;
  const resultOptions = { "": "Final results", true: "Superseded results" };

  function handleChange(values) {
    for (const field of timeFields) field.hidden = values.period !== "custom";
    onChange(buildQuery(values));
  }

  return renderFilterForm(
    handleChange,
    renderField("Period", renderSelect({ name: "period" }, PERIODS, params.period ?? impliedPeriod)),
    timeFields,
    renderField("Speaker", renderSearchInput("search", params.search)),
    renderSelects(MAIN_SELECTS),
    h(
      "details",
      { open: [...Object.keys(OTHER_SELECTS), "speaker", "reference", "superseded"].some((name) => params[name]) },
      h("summary", "More filters"),
      h(
        "div.filters",
        renderField("Exact reference", renderSearchInput("reference", params.reference, 256)),
        renderField("Exact name", renderSearchInput("speaker", params.speaker)),
        renderSelects(OTHER_SELECTS),
        renderField("Live calls", renderSelect({ name: "superseded" }, resultOptions, params.superseded)),
      ),
    ),
    renderHint("Speaker matches any part of a name, in any case or accents. Erased speakers have no records."),
  );
}
