// Every field of the API's `GroupSettings`: its label, its control and the display of its values.

import { h } from "../dom.js";
import { formatCount, formatIdentifier } from "../format.js";
import { renderCheckbox, renderField, renderName } from "./elements.js";
import { attachHint, renderSelect } from "./form-controls.js";

const removeRoundingError = (value) => Number(value.toPrecision(12));
const formatList = (items) => items.join(", ") || "None";

// A type has `format(value)`, and `create({name, label, value, groupNames})`, which returns {field, control, read}.

const defineInput = ({ tag = "input", attributes, unit, serialize = String, parse, format }) => ({
  format,
  create({ name, label, value }) {
    const control = Object.assign(h(tag, { name, autocomplete: "off", ...attributes }), { value: serialize(value) });
    const field = renderField(unit ? `${label} (${unit})` : label, control);
    return { field, control, read: () => parse(control.value.trim()) };
  },
});

const defineNumber = (unit, [min, max], options) =>
  defineInput({
    attributes: { type: "number", required: true, min, max, step: options.step ?? "any" },
    unit,
    parse: Number,
    ...options,
  });

const definePercentage = (range) =>
  defineNumber("%", range, {
    serialize: (fraction) => removeRoundingError(100 * fraction),
    parse: (text) => removeRoundingError(text / 100),
    format: (fraction) => `${removeRoundingError(100 * fraction)}%`,
  });

/** The option "" stands for null. */
const defineChoice = (labelsByValue) => ({
  format: (value) => labelsByValue[value ?? ""] ?? value,
  create({ name, label, value }) {
    const control = renderSelect({ name }, labelsByValue, value ?? "");
    return { field: renderField(label, control), control, read: () => control.value || null };
  },
});

const DAYS = defineNumber("days", [0, 3650], { step: 1, format: (days) => formatCount(days, "day") });

const SWITCH = {
  format: (isOn) => (isOn ? "On" : "Off"),
  create({ name, label, value }) {
    const field = renderCheckbox(label, { name, checked: value });
    return { field, control: field.control, read: () => field.control.checked };
  },
};

const GROUP_LIST = {
  format: formatList,
  create({ name, label, value: selectedNames, groupNames }) {
    const checkboxes = [...new Set([...selectedNames, ...groupNames])].map((value) =>
      renderCheckbox(renderName(value), { value, checked: selectedNames.includes(value) }),
    );
    const list = checkboxes.length ? h("div.option-list", checkboxes) : h("p.muted", "There is no other group.");
    const control = h("fieldset", { name }, h("legend", label), list);
    return { field: control, control, read: () => [...control.querySelectorAll(":checked")].map((box) => box.value) };
  },
};

function parseParameters(text) {
  try {
    return JSON.parse(text || "{}");
  } catch (cause) {
    throw new Error('The classifier parameters must be JSON, such as {"advqsi": {"preset": "paper"}}.', { cause });
  }
}

const warnIfLowered = (warning) => (oldValue, newValue) => newValue < oldValue && warning;

/** Settings by name, under their section's title. `getWarning(old, new)` returns the consequence of a risky change. */
export const SETTINGS_BY_SECTION = {
  Decisions: {
    false_match_rate: {
      label: "False-match rate",
      hint: "The target fraction of impostors who are accepted. A lower rate rejects more genuine callers.",
      type: definePercentage([0.0001, 50]),
      getWarning: (oldRate, newRate) => newRate > oldRate && "More impostors will be accepted.",
    },
    mode: {
      label: "Mode",
      hint: "In passphrase mode, speakers say the same words when they enroll and when they call.",
      type: defineChoice({ "free-speech": "Free speech", passphrase: "Passphrase" }),
      getWarning: () => "The group is retrained. Its recordings must suit the new mode.",
    },
  },
  Enrollment: {
    min_speech_seconds: {
      label: "Minimum speech",
      hint: "A new speaker's recordings are held until they have this much speech, excluding pauses.",
      type: defineNumber("seconds", [0, 60], { format: (seconds) => `${seconds} s` }),
    },
    require_consent: {
      label: "Require consent",
      hint: "Refuses to enroll a speaker whose consent is not recorded.",
      type: SWITCH,
    },
    update_voiceprints: {
      label: "Update voiceprints from calls",
      hint: "Adds confidently verified calls to the enrollment of speakers who have consented. Needs free speech.",
      type: SWITCH,
      getWarning: (_, isOn) => isOn && "The audio of verified calls will be stored.",
    },
  },
  "Fraud checks": {
    replays: {
      label: "Replayed audio",
      hint: "What happens when a verification repeats audio that Earmark has heard before.",
      type: defineChoice({ refuse: "Refuse", flag: "Flag only" }),
    },
    replay_days: {
      label: "Keep replay fingerprints",
      hint: "How long a verified call can be recognized if it is replayed. With 0, none is kept.",
      type: DAYS,
      getWarning: warnIfLowered("Replays will be recognized for a shorter time."),
    },
    synthetic_speech: {
      label: "Synthetic speech",
      hint: "What happens when a cloned or generated voice is detected, in a call or an enrollment.",
      type: defineChoice({ "": "The deployment's default", refuse: "Refuse", flag: "Flag only", off: "Do not check" }),
    },
    watchlists: {
      label: "Watchlists",
      hint: "Up to 8 groups that every caller and enrollment is screened against.",
      type: GROUP_LIST,
    },
  },
  Cases: {
    failed_call_days: {
      label: "Keep failed calls' voiceprints",
      hint: "Cases link the failed calls of one voice across accounts. No audio is kept. With 0, cases are off.",
      type: DAYS,
      getWarning: warnIfLowered("Older voiceprints, and the cases that rest on them, will be erased permanently."),
    },
    false_link_rate: {
      label: "False-link rate",
      hint: "The target fraction of voiceprints that are linked to another person's voice.",
      type: definePercentage([0.0001, 10]),
    },
  },
  Engine: {
    engine: {
      label: "Engine",
      hint: "auto, neural, builtin, or a classifier such as vq:lar. With auto, the best installed network is used.",
      type: defineInput({ attributes: { required: true, maxlength: 64 }, parse: String, format: String }),
      getWarning: () => "The group is retrained with the new engine.",
    },
    classifiers: {
      label: "Additional classifiers",
      hint: "Kept trained for fusion and research. Separate them with commas, as in advqsi:mfcc, advqsi:lar.",
      type: defineInput({
        serialize: (names) => names.join(", "),
        parse: (text) => text.split(/[\s,;]+/).filter(Boolean),
        format: formatList,
      }),
    },
    parameters: {
      label: "Classifier parameters",
      hint: 'JSON, by classifier, such as {"advqsi": {"preset": "paper"}}.',
      type: defineInput({
        tag: "textarea",
        attributes: { rows: 3, spellcheck: "false" },
        serialize: (parameters) => JSON.stringify(parameters, null, 2),
        parse: parseParameters,
        format: JSON.stringify,
      }),
    },
  },
};

export const SETTINGS = Object.assign({}, ...Object.values(SETTINGS_BY_SECTION));

/** Returns {node, read}. `groupNames` are the groups that a setting may refer to. */
export function createSettingControl(name, value, groupNames) {
  const { label, hint, type } = SETTINGS[name];
  const { field, control, read } = type.create({ name, label, value, groupNames });
  return { node: attachHint(field, control, hint), read };
}

/** Lists `changes`, which has {old, new} by the name of a setting or of any other field. */
export function renderChanges(changes) {
  const items = Object.entries(changes).map(([name, change]) => {
    const formatValue = SETTINGS[name]?.type.format ?? ((value) => String(value ?? "none"));
    const [oldValue, newValue] = [change.old, change.new].map((value) => renderName(formatValue(value)));
    return h("li", `${SETTINGS[name]?.label ?? formatIdentifier(name)}: `, oldValue, " → ", h("strong", newValue));
  });
  return h("ul.changes", items);
}
