// Display formatting of numbers, times and identifiers.

const formatNumber = (value, options) => value.toLocaleString("en", options);

export const formatDecimal = (value, maxFractionDigits = 0) =>
  formatNumber(value, { maximumFractionDigits: maxFractionDigits });
export const formatSignificant = (value) => formatNumber(value, { maximumSignificantDigits: 3 });
export const formatPercent = (fraction) => formatNumber(fraction, { style: "percent", maximumSignificantDigits: 2 });
export const formatSeconds = (value) => `${formatDecimal(value, 1)} s`;
export const formatCount = (count, noun) => `${formatDecimal(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatClockTime = (timeSeconds) =>
  `${Math.floor(timeSeconds / 60)}:${String(Math.floor(timeSeconds % 60)).padStart(2, "0")}`;

/** Formats a duration in its largest units, such as "42 s", "5 min" or "3 h 20 min". */
export function formatDuration(durationSeconds) {
  const [minutes, hours, days] = [60, 3600, 86400].map((unitSeconds) => Math.floor(durationSeconds / unitSeconds));
  if (days >= 2) return `${days} days`;
  if (hours) return minutes % 60 ? `${hours} h ${minutes % 60} min` : `${hours} h`;
  return minutes ? `${minutes} min` : `${Math.max(0, Math.floor(durationSeconds))} s`;
}

export const formatDateTime = (isoTimestamp) =>
  new Date(isoTimestamp).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
export const formatTime = (isoTimestamp) => new Date(isoTimestamp).toLocaleTimeString(undefined, { timeStyle: "short" });
export const formatIdentifier = (identifier) => identifier[0].toUpperCase() + identifier.slice(1).replaceAll("_", " ");

/** Formats an estimated probability without rounding it to 0% or 100%. */
export const formatProbability = (probability) =>
  probability > 0.99 ? "over 99%" : probability < 0.01 ? "under 1%" : formatPercent(probability);
