// Sends an archive's calls, and records each row's outcome in the row.

import { buildPath, uploadAudio } from "../api.js";
import { describeProblem } from "../error-messages.js";
import { buildBatchQuery, splitIntoBatches } from "./archive-plan.js";

// An error with one of these statuses concerns the rows that were sent. Any other stops the upload.
const ROW_ERROR_STATUSES = [409, 413, 422];
const GROUP_ERROR_CODES = ["no_speakers", "not_trained", "engine_unavailable", "too_many_speakers"];

/** Sends the rows whose `status` is "pending". If it throws, the rows without an outcome stay pending. */
export async function uploadRows(rows, { group, agents, isDryRun, signal, onProgress }) {
  async function uploadBatch(batch) {
    const [{ values }] = batch;
    if (/^\.{1,2}$|\//.test(values.speaker)) return refuseRows(batch, "A name cannot be dots or contain a slash (/).");
    try {
      const path = buildPath`groups/${group}/speakers/${values.speaker}/archive`;
      const query = { ...buildBatchQuery(batch), agents, dry_run: isDryRun };
      const files = batch.map((row) => row.file);
      const { calls } = await uploadAudio(path, files, query, { signal });
      for (const [index, call] of calls.entries()) Object.assign(batch[index], { status: call.status, call });
    } catch (error) {
      if (!ROW_ERROR_STATUSES.includes(error.status) || GROUP_ERROR_CODES.includes(error.code)) throw error;
      // A request is atomic, so it is sent again without the file that the error names.
      const [, fileNumber, detail] = error.detail?.match(/^File (\d+) (?:\(.*?\): )?(.*)/s) ?? [];
      if (!fileNumber) return refuseRows(batch, error.message);
      refuseRows([batch[fileNumber - 1]], describeProblem({ ...error, detail }));
      if (batch.length > 1) await uploadBatch(batch.toSpliced(fileNumber - 1, 1));
    }
  }

  for (const batch of splitIntoBatches(rows.filter((row) => row.status === "pending"))) {
    await uploadBatch(batch);
    onProgress();
  }
}

function refuseRows(rows, detail) {
  for (const row of rows) Object.assign(row, { status: "refused", detail });
}
