import { h } from "../dom.js";

/** `onFiles` receives a promise of [{file, directories}]; `directories` names the file's ancestors, outermost first. */
export function renderDropZone(text, onFiles, { multiple = false } = {}) {
  function renderFilePicker(label, attributes) {
    const input = h("input", { type: "file", hidden: true, onchange: handleChange, ...attributes });
    function handleChange() {
      const entries = [...input.files].map((file) => ({
        file,
        directories: file.webkitRelativePath.split("/").slice(0, -1),
      }));
      input.value = ""; // otherwise selecting the same file again fires no change event
      if (entries.length) onFiles(Promise.resolve(entries));
    }
    return [h("button", { type: "button", onclick: () => input.click() }, label), input];
  }

  function handleDrop({ dataTransfer }) {
    zone.classList.remove("drag-over");
    const items = [...dataTransfer.items].filter((item) => item.kind === "file");
    const entries = items.map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry?.isDirectory ? listFilesRecursively(entry, []) : { file: item.getAsFile(), directories: [] };
    });
    if (entries.length) onFiles(Promise.all(entries).then((entryLists) => entryLists.flat()));
  }

  const pickers = multiple
    ? [
        renderFilePicker("Choose files", { multiple: true }),
        renderFilePicker("Choose a folder", { webkitdirectory: true }),
      ]
    : renderFilePicker("Choose a file");
  const zone = h(
    "div.drop-zone",
    {
      ondrop: handleDrop,
      ondragover: () => zone.classList.add("drag-over"),
      ondragleave: () => zone.classList.remove("drag-over"),
    },
    h("p.muted", text),
    h("div.actions", pickers),
  );
  return zone;
}

async function listFilesRecursively(entry, directories) {
  if (entry.isFile) return [{ file: await new Promise(entry.file.bind(entry)), directories }];
  const [reader, entries] = [entry.createReader(), []];
  for (let batch; (batch = await new Promise(reader.readEntries.bind(reader))).length;) {
    for (const childEntry of batch) entries.push(await listFilesRecursively(childEntry, [...directories, entry.name]));
  }
  return entries.flat();
}

export async function getSingleFile(entriesPromise) {
  const entries = await entriesPromise;
  if (entries.length !== 1) throw new Error("Give one recording at a time.");
  return entries[0].file;
}
