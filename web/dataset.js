/** Dropping a folder or pictures on SBA Dataset. */
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addWidget, button, element } from "./dom.js";
import { placesOf, setValue, widgetFor } from "./graph.js";
import { refreshLists } from "./loaders.js";
import { ask, checkSize, reporting, tell, upload } from "./server.js";

const INVITATION = "Drop a folder or pictures here";
const LOOSE = "pictures"; // the folder for files that come without one
const FOR_THE_CANVAS = /\.(safetensors|zip|json)$/i;
const FAILED = "The pictures were not uploaded";

const isHidden = (path) => /(^|\/)(\.|__MACOSX\/)/.test(path);
const promised = (method) => new Promise((resolve, reject) => method(resolve, reject));

/** [path, file] for all that a dropped entry holds. */
async function* filesOf(entry) {
  if (isHidden(entry.name)) return;
  if (entry.isFile) return yield [entry.fullPath.slice(1), await promised(entry.file.bind(entry))];
  const reader = entry.createReader();
  for (let some; (some = await promised(reader.readEntries.bind(reader))).length; ) {
    for (const child of some) yield* filesOf(child);
  }
}

async function* droppedFiles(entries) {
  const top = entries.length === 1 && entries[0].isDirectory ? "" : `${LOOSE}/`;
  for (const entry of entries) {
    for await (const [path, file] of filesOf(entry)) yield [top + path, file];
  }
}

async function packed(files) {
  const [limits, form, others] = [await ask("limits"), new FormData(), []];
  let [count, size] = [0, 0];
  for await (const [path, file] of files) {
    if (++count > limits.dataset_files) {
      throw new Error(`A dataset holds at most ${limits.dataset_files.toLocaleString()} files.`);
    }
    if (isHidden(path)) continue;
    if (limits.dataset_endings.some((ending) => path.toLowerCase().endsWith(ending))) {
      checkSize((size += file.size), limits.dataset_bytes);
      form.append(encodeURIComponent(path), file, "file");
    } else others.push(file.name);
  }
  if (form.keys().next().done) throw new Error("There is no picture here.");
  return { form, others };
}

/** Upload the files, choose their folder, and run the node alone for its preflight. */
async function take(node, files, status) {
  const say = (text) => (status.textContent = text);
  try {
    say("Reading the folder…");
    const { form, others } = await packed(files);
    const sending = (share) => say(`Uploading… ${Math.floor(100 * share)}%`);
    const { folder } = await upload("upload_dataset", form, sending);
    const more = others.length > 5 ? ` and ${others.length - 5} more` : "";
    const left = others.length ? ` Left out: ${others.slice(0, 5).join(", ")}${more}.` : "";
    tell("success", "Pictures uploaded", `They are in input/${folder}.${left}`);
    await refreshLists();

    const place = [...placesOf("SBADataset")].find((each) => each.node === node);
    const chooser = place && widgetFor(place, "folder");
    if (!chooser) return; // another tab is open by now, or another node chooses the folder
    setValue(chooser, folder);
    node.showReport(); // the old folder's must not stand for this one
    app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState();
    // Newer frontends drop a result that comes before the server has confirmed its job.
    const show = ({ detail }) => detail.node === place.id && node.showReport(detail.output);
    api.addEventListener("executed", show);
    await app.queuePrompt(-1, 1, [place.id]).finally(() => api.removeEventListener("executed", show));
  } finally {
    say(INVITATION);
  }
}

export function acceptPictures(node) {
  const status = element("span.sba-line", {}, INVITATION);
  const picker = element("input", { type: "file", webkitdirectory: true, hidden: true });
  picker.onchange = () => {
    const files = Array.from(picker.files, (file) => [file.webkitRelativePath, file]);
    picker.value = "";
    reporting(FAILED, () => take(node, files, status));
  };
  const choose = button("Choose a folder…", "Upload a folder of pictures", () => picker.click());
  addWidget(node, "drop", element("div.sba-drop sba-between", {}, status, choose, picker), 36, () => 36);

  node.onDragOver = ({ dataTransfer }) => dataTransfer.types.includes("Files");
  node.onDragDrop = ({ dataTransfer }) => {
    // A drop's items can be read only while it is being handled.
    const entries = Array.from(dataTransfer.items, (item) => item.webkitGetAsEntry()).filter(Boolean);
    if (entries.every((entry) => entry.isFile && FOR_THE_CANVAS.test(entry.name))) return false;
    reporting(FAILED, () => take(node, droppedFiles(entries), status));
    return true;
  };
}
