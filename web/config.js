/** Dropping a kohya training config on SBA Train. The server translates it. */
import { app } from "../../scripts/app.js";
import { placesOf, setValue, widgetFor } from "./graph.js";
import { reporting, tell, upload } from "./server.js";

const CONFIG = /\.(toml|json)$/i;
const WORKFLOW = /"(nodes|class_type)"\s*:/;

/** SBA Train's place, and that of the SBA Dataset that is wired straight to it. */
function placesFor(node) {
  const train = [...placesOf("SBATrain")].find((each) => each.node === node);
  if (!train) throw new Error("Its workflow is no longer open.");
  const source = node.getInputNode(node.findInputSlot("dataset"));
  return source?.type === "SBADataset" ? [train, { ...train, node: source }] : [train];
}

async function take(node, file) {
  if (WORKFLOW.test(await file.text())) return app.handleFile(file);
  const { settings, unused } = await upload("translate_config", file);
  const [places, set, unreached] = [placesFor(node), [], []];
  for (const [name, value] of Object.entries(settings)) {
    const widget = places.map((place) => widgetFor(place, name)).find(Boolean);
    if (widget) setValue(widget, value);
    (widget ? set : unreached).push(name);
  }
  app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState();

  const lines = [`Set: ${set.join(", ") || "nothing"}.`];
  if (set.includes("rank") && node.isInputConnected(node.findInputSlot("adapter"))) {
    lines.push("The connected adapter keeps its own rank.");
  }
  if (unreached.length) {
    const why = "Another node computes it, or no SBA Dataset is wired straight to this one";
    unused.push(`${unreached.join(", ")}: ${why}.`);
  }
  if (unused.length) lines.push("Not used:", ...unused.map((line) => `• ${line}`));
  tell("info", `Settings from ${file.name}`, lines.join("\n"), { stays: true });
}

export function acceptConfig(node) {
  node.onDragOver = ({ dataTransfer }) => dataTransfer.types.includes("Files");
  node.onDragDrop = ({ dataTransfer: { files } }) => {
    const [file] = files;
    if (files.length !== 1 || !CONFIG.test(file.name)) return false;
    reporting(`${file.name} was not used`, () => take(node, file));
    return true;
  };
}
