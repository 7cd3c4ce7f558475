// Text input for a speaker's name, with suggestions if the user may list the group's speakers.

import { buildPath, getJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { hasScope } from "../session.js";

const SUGGESTION_COUNT = 8;
const DEBOUNCE_MS = 150;

export const normalizeName = (text) => text.trim().normalize();

/** Calls `onPause` when typing in `input` pauses, unless `signal` is aborted. */
export function addTypingListener(input, signal, onPause) {
  let timer;
  input.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(() => signal.aborted || onPause(), DEBOUNCE_MS);
  });
}

/** Add both `input` and `suggestions` to the page. */
export function createSpeakerInput(group, signal, attributes) {
  const input = h("input", { list: "speaker-suggestions", maxlength: 128, autocomplete: "off", ...attributes });
  const suggestions = h("datalist", { id: "speaker-suggestions" });
  const getName = () => normalizeName(input.value);

  async function loadSuggestions() {
    const search = getName();
    const query = { search, limit: SUGGESTION_COUNT };
    const page = await getJson(buildPath`groups/${group}/speakers`, query, { signal }).catch(() => ({ speakers: [] }));
    if (search !== getName()) return;
    // The browser hides an option unless its value or its label contains the typed text, accents included.
    const getLabel = (name) => !name.toLowerCase().includes(search.toLowerCase()) && `Matches ${search}`;
    setChildren(
      suggestions,
      page.speakers.map(({ speaker }) => h("option", { value: speaker, label: getLabel(speaker) })),
    );
  }

  if (hasScope("enrol")) addTypingListener(input, signal, loadSuggestions);
  return { input, suggestions, getName };
}
