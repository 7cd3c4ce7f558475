// Matches a manifest's rows with the chosen files, and divides them into requests.

const MAX_BATCH_CALLS = 10;
const MAX_BATCH_BYTES = 190 * 2 ** 20; // under the limit of a request
const AUDIO_COLUMNS = ["channel", "encoding", "sample_rate"];
const TERMS_COLUMNS = ["consent", "consented_at", "expires_at"];

/** Windows and macOS ignore case in paths, and macOS decomposes accents. */
const splitPath = (path) =>
  path
    .normalize()
    .toLowerCase()
    .split("/")
    .filter((segment) => !/^\.{0,2}$/.test(segment));

const listSuffixes = (segments) => segments.map((_, index) => segments.slice(index).join("/"));

/**
 * Returns a function from a manifest's path to the files that it may mean. The browser knows only the end of each
 * file's path, so either path may be a suffix of the other.
 */
function createFileFinder(entries) {
  const paths = entries.map(({ file, directories }) => ({
    file,
    suffixes: listSuffixes(splitPath([...directories, file.name].join("/"))),
  }));
  const byPath = Map.groupBy(paths, ({ suffixes }) => suffixes[0]);
  const bySuffix = Map.groupBy(
    paths.flatMap(({ file, suffixes }) => suffixes.map((suffix) => ({ file, suffix }))),
    ({ suffix }) => suffix,
  );
  return (path) => {
    const suffixes = listSuffixes(splitPath(path));
    const matches = bySuffix.get(suffixes[0]) ?? byPath.get(suffixes.find((suffix) => byPath.has(suffix)));
    return (matches ?? []).map(({ file }) => file);
  };
}

/** Returns {line, values, file, status, detail} for each row. Its `status` is "pending", or "refused" with a `detail`. */
export function planRows(manifestRows, entries) {
  const findFiles = createFileFinder(entries);
  const rows = manifestRows.map(({ line, values, error }) => {
    const files = error ? [] : findFiles(values.file);
    const fileError = files.length ? "Several of the chosen files have this path." : "The file was not chosen.";
    return { line, values, file: files[0], detail: error ?? (files.length === 1 ? null : fileError) };
  });
  const validRows = rows.filter((row) => !row.detail);
  for (const sameFileRows of Map.groupBy(validRows, (row) => row.file).values()) {
    if (new Set(sameFileRows.map((row) => splitPath(row.values.file).join("/"))).size === 1) continue;
    for (const row of sameFileRows) row.detail = "Different paths match one chosen file. Choose the whole folder.";
  }
  return rows.map((row) => ({ ...row, status: row.detail ? "refused" : "pending" }));
}

/** A speaker's calls are compared with each other, so they are sent together, in batches of about equal size. */
export function splitIntoBatches(rows) {
  const getKey = ({ values }) => JSON.stringify([values.speaker, ...AUDIO_COLUMNS.map((name) => values[name])]);
  return [...Map.groupBy(rows, getKey).values()].flatMap((speakerRows) => {
    const maxCallCount = Math.ceil(speakerRows.length / Math.ceil(speakerRows.length / MAX_BATCH_CALLS));
    const batches = [];
    for (const row of speakerRows) {
      const batch = batches.at(-1);
      const byteCount = batch?.reduce((total, { file }) => total + file.size, row.file.size);
      if (batch?.length < maxCallCount && byteCount <= MAX_BATCH_BYTES) batch.push(row);
      else batches.push([row]);
    }
    return batches;
  });
}

/** Returns the query parameters of a batch. If its rows differ in a consent term, the last value applies. */
export function buildBatchQuery(batch) {
  const values = Object.assign({}, ...batch.map((row) => row.values));
  const query = Object.fromEntries([...AUDIO_COLUMNS, ...TERMS_COLUMNS].map((name) => [name, values[name]]));
  return { ...query, reference: values.reference && batch.map((row) => row.values.reference ?? "") };
}
