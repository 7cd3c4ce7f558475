// Translates the API's problem details, which address programmers, into messages for the console's users.

const TEMPORARILY_UNAVAILABLE = "Earmark is temporarily unavailable. Try again in a moment.";
const BUSY = "Earmark is busy. Try again in a moment.";

// A code that is not listed keeps the API's `detail`, without its markup.
const MESSAGES_BY_CODE = {
  already_expired: "The expiry date is in the past. Choose a later date.",
  ambiguous_channel: "This recording has a different speaker on each side. Choose the side to use.",
  answer_not_found: "This record no longer exists. It has expired, or its speaker was erased.",
  call_ended: "The call has ended.",
  call_not_found: "This call does not exist, or it has expired.",
  case_not_found: "This case no longer exists. It was merged into another, or its calls have expired.",
  consent_required: "This group requires consent. Record how the speaker gave it, then try again.",
  database_unavailable: "Earmark cannot reach its database. Try again in a moment.",
  engine_not_trained: "That classifier is not trained in this group. An administrator can add it in the settings.",
  engine_unavailable: "The speaker recognition model is not installed. Tell an administrator.",
  internal_error: "Earmark failed to process the request. Try again, and tell an administrator if it fails again.",
  invalid_channel: "This recording does not have the side that is chosen. Choose another.",
  job_not_found: "This job no longer exists. Results are kept for a day.",
  key_not_found: "This key no longer exists.",
  model_missing: "The speaker recognition model is not installed. Tell an administrator.",
  models_changed: TEMPORARILY_UNAVAILABLE,
  not_migrated: "Earmark's database must be upgraded. Tell an administrator.",
  not_trained: "Training has not finished yet. Try again in a moment.",
  overloaded: BUSY,
  rate_limited: "Too many requests were sent. Wait a minute, then try again.",
  recording_not_found: "This recording no longer exists.",
  request_too_large: "That is too much to upload at once. Choose fewer or shorter files.",
  several_voices: "More than one person speaks in the recording. Use a recording of the speaker alone.",
  stopping: TEMPORARILY_UNAVAILABLE,
  too_many_calls: BUSY,
  too_many_updates: "This call has been changed too many times.",
  unauthorized: "Your sign-in is no longer valid. Sign in again.",
  unreadable_audio: "This file is empty, damaged or not audio. Use WAV, FLAC, MP3, M4A, Ogg or WebM.",
  upload_stalled: "The upload stalled. Check your connection, then try again.",
};

const FIELD_LABELS = {
  calls_per_minute: "request limit",
  expires_at: "expiry date",
  false_match_rate: "false-match rate",
  group: "group name",
  scopes: "permissions",
  since: "start date",
  speaker: "speaker's name",
  until: "end date",
  url: "address",
};

// Pairs of a pattern of Pydantic's message and the predicate that replaces it.
const VALIDATION_RULES = [
  [/^String should match pattern '\^\(?\[\^\/.*/, "cannot contain a slash (/) or a control character"],
  [/^String should match pattern.*/, "contains a character that is not allowed"],
  [/^(Field required|\w+ should have at least 1 (character|item)\b).*/, "cannot be empty"],
  [/^\w+ should have (at \w+ \d+ \w+).*/, "must have $1"],
  [/^Input should be greater than or equal to (.*)/, "must be at least $1"],
  [/^Input should be less than or equal to (.*)/, "must be at most $1"],
  [/^Input should be ((greater|less) than .*)/, "must be $1"],
  [/^Input should be a valid integer.*/, "must be a whole number"],
  [/^Input should be a (valid|finite) number.*/, "must be a number"],
  [/^(Input should be a valid URL|URL scheme).*/, "must be a web address that begins with https:// or http://"],
  [/^Input should be a valid date.*/, "must be a date"],
];

const getFieldLabel = (name) => FIELD_LABELS[name] ?? name.replaceAll("_", " ");
const removeMarkup = (text) => text.replace(/`([^`]*)`/g, (_, name) => getFieldLabel(name));
const formatSentence = (text) => text[0].toUpperCase() + text.slice(1).replace(/\.?$/, ".");

/** Describes one validation error, such as "body.name: String should match pattern …". */
function describeValidationError(text) {
  const [, location, message] = text.match(/^(?:([\w.]+): )?(.*)$/s);
  const field = location?.split(".").findLast((part) => !/^(\d+|body|query|path)$/.test(part));
  const subject = `The ${field ? getFieldLabel(field) : "value"}`;
  const rule = VALIDATION_RULES.find(([pattern]) => pattern.test(message));
  if (rule) return `${subject} ${message.replace(...rule)}.`;
  const isCustomMessage = !location || message.startsWith("Value error, ");
  return isCustomMessage ? formatSentence(removeMarkup(message.replace("Value error, ", ""))) : `${subject} is not valid.`;
}

/** Returns a plain message for problem details, or for an error that is embedded in a response. */
export function describeProblem({ status, code, detail }) {
  if (Object.hasOwn(MESSAGES_BY_CODE, code)) return MESSAGES_BY_CODE[code];
  if (!detail) return status >= 502 ? TEMPORARILY_UNAVAILABLE : `The request failed with status ${status}.`;
  if (code === "forbidden" && detail.startsWith("This request requires"))
    return "You do not have permission to do this. Ask an administrator.";
  if (code !== "invalid_request") return formatSentence(removeMarkup(detail));
  return [...new Set(detail.split(/; (?=[\w.]+: )/).map(describeValidationError))].join(" ");
}
