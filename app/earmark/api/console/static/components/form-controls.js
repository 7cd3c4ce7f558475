// Controls of the forms that filter lists and change settings.

import { h } from "../dom.js";
import { replaceRouteParams } from "../navigation.js";
import { renderField } from "./elements.js";
import { normalizeName } from "./speaker-input.js";

const SEARCH_DEBOUNCE_MS = 250;

/** `options` is an array of [value, label], or an object of labels by value. */
export function renderSelect(attributes, options, selectedValue) {
  const entries = Array.isArray(options) ? options : Object.entries(options);
  return h(
    "select",
    attributes,
    entries.map(([value, label]) => h("option", { value, selected: value === selectedValue }, label)),
  );
}

export const renderSearchInput = (name, value, maxlength = 128) =>
  h("input", { type: "search", name, value, maxlength, autocomplete: "off" });

export const renderNameInput = (name, attributes) =>
  h("input", { name, required: true, maxlength: 128, autocomplete: "off", ...attributes });

export const readName = (fields, name) => normalizeName(fields.get(name));

/** Returns `field` with `hint` under it, as the description of `control`. */
export function attachHint(field, control, hint) {
  const hintNode = h("p.hint", hint);
  control.ariaDescribedByElements = [hintNode];
  return h("div.hinted-field", field, hintNode);
}

export const renderHintedField = (label, control, hint) => attachHint(renderField(label, control), control, hint);

/** Calls `onChange` with the trimmed values by name, now and after each edit, and keeps them in the page's URL. */
export function renderFilterForm(onChange, ...children) {
  const form = h("form.filters", { role: "search", oninput: handleInput, onsubmit: handleSubmit }, children);
  const readValues = () => Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
  let debounceTimer;

  function applyValues() {
    clearTimeout(debounceTimer);
    if (!form.isConnected) return;
    replaceRouteParams(readValues());
    onChange(readValues());
  }

  function handleInput({ target }) {
    if (target.matches("select")) return applyValues();
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(applyValues, SEARCH_DEBOUNCE_MS);
  }

  function handleSubmit(event) {
    event.preventDefault();
    applyValues();
  }

  onChange(readValues());
  return form;
}

/** Shows a secret that the API returns once, selected for copying. */
export function showSecret(container, label, secret) {
  const input = h("input.secret", { readonly: true, value: secret });
  container.replaceChildren(h("div.notice.good", renderField(label, input)));
  input.focus();
  input.select();
}

/** Returns the start of a date input's day in the browser's time zone, `dayOffset` days later, as ISO 8601. */
export function getStartOfDay(dateText, dayOffset = 0) {
  const date = new Date(`${dateText}T00:00`);
  date.setDate(date.getDate() + dayOffset);
  return date.toISOString();
}
