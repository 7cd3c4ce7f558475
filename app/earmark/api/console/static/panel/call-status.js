// A live call's state, in an agent's terms.

const ASK_OTHERWISE = "Use another way to check who the caller is.";

const createStatus = (variant, icon, title, advice) => ({ variant, icon, title, advice });
const createListeningStatus = (advice) => createStatus("plain", "waveform", "Listening", advice);

// Reasons that leave a call undecided, and that more speech does not resolve.
const STATUSES_BY_REASON = {
  not_enrolled: createStatus("warn", "person", "Not enrolled", `This customer has no voiceprint. ${ASK_OTHERWISE}`),
  opted_out: createStatus("warn", "person", "Opted out", `Do not offer enrollment. ${ASK_OTHERWISE}`),
  no_speakers: createStatus("warn", "person", "Not enrolled", `Nobody is enrolled yet. ${ASK_OTHERWISE}`),
  not_trained: createStatus("warn", "clock", "Not ready", `The voiceprint is still being made. ${ASK_OTHERWISE}`),
  speaker_throttled: createStatus("bad", "lock", "Locked out", `Too many attempts have failed. ${ASK_OTHERWISE}`),
  stale: createStatus("warn", "clock", "Result delayed", "Wait for a current result before any sensitive action."),
  no_claim: createListeningStatus("Look up the customer's account to verify them."),
};

const ADVICE_BY_REASON = {
  close_speakers: "The voice fits two customers.",
  on_watchlist: "Follow your fraud procedure.",
  replay: "Follow your fraud procedure.",
  several_voices: "More than one person is speaking.",
  synthetic_speech: "Follow your fraud procedure.",
  voice_changed: "Verify whoever is speaking now.",
  watchlist_unchecked: ASK_OTHERWISE,
  wrong_phrase: "The words were not the passphrase.",
};

const ENROLLMENT_FAILURES = {
  insufficient_speech: "There was too little speech.",
  on_watchlist: "Follow your fraud procedure.",
  several_voices: "More than one person is speaking.",
};

function describeEnrollment({ state, reason, recordings, is_enrolled: isEnrolled }) {
  if (Object.keys(recordings).length) {
    // The list of live calls has no `is_enrolled`, so the recordings may be held.
    if (isEnrolled === undefined) return createStatus("plain", "person", "Recording stored");
    return isEnrolled
      ? createStatus("plain", "person", "Enrolled", "They can be verified on their next call, but not on this one.")
      : createStatus("warn", "clock", "Held for review", "A supervisor must confirm the recording before it is used.");
  }
  if (reason === "consent_required") return createStatus("warn", "person", "Consent needed", "Ask for their consent.");
  if (reason || state === "ended")
    return createStatus("warn", "cross", "Enrollment failed", ENROLLMENT_FAILURES[reason] ?? "Nothing was stored.");
  return createStatus("plain", "waveform", "Enrolling", "Keep the caller talking.");
}

/** Returns the `variant`, `icon`, `title` and `advice` for a call of the API. */
export function describeCall(call) {
  const { state, task, decision, reason } = call;
  if (state === "waiting") return createStatus("plain", "clock", "Waiting for audio", "The call has not connected yet.");
  if (task === "enrol") return describeEnrollment(call);
  const [matchTitle, failureTitle] = task === "verify" ? ["Verified", "Not verified"] : ["Identified", "Not identified"];
  if (decision === "match" && listRisks(call).length)
    return createStatus("warn", "alert", `${matchTitle}, with a risk`, "The voice matches, but check the risk below.");
  if (decision === "match") return createStatus("good", "check", matchTitle, "The voice matches the voiceprint.");
  if (decision === "unknown")
    return createStatus("bad", "cross", failureTitle, ADVICE_BY_REASON[reason] ?? `No match. ${ASK_OTHERWISE}`);
  const status = STATUSES_BY_REASON[reason] ?? createListeningStatus(ADVICE_BY_REASON[reason] ?? "Keep the caller talking.");
  const hasEndedUndecided = state === "ended" && status.icon === "waveform";
  return hasEndedUndecided ? createStatus("warn", "cross", failureTitle, "The call ended before a decision.") : status;
}

/** Returns a [variant, text] pair for each fraud signal of a call. */
export function listRisks({ watchlists, replay, synthetic, voice_changed: hasVoiceChanged }) {
  const statuses = Object.values(watchlists);
  return [
    statuses.includes("hit") && ["bad", "On a watchlist"],
    replay && ["bad", "Replayed audio"],
    synthetic && ["bad", "Synthetic voice"],
    hasVoiceChanged && ["bad", "Voice changed"],
    statuses.includes("unchecked") && ["warn", "Watchlist not checked"],
  ].filter(Boolean);
}
