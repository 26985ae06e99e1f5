/** Adapters and bundles that are dropped or opened, and exporting a bundle. */
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { setValue } from "./graph.js";
import { lookUp, record, refreshLists, wanted } from "./loaders.js";
import { ask, checkSize, reporting, request, tell, upload } from "./server.js";

const ZIP_END = 1 << 21; // bytes at the end of a zip, where its names are
const LONGEST_HEADER = 1e8; // safetensors' own limit

async function isAdapter(file) {
  if (!/\.safetensors$/i.test(file.name) || file.size < 8) return false;
  const length = Number(new DataView(await file.slice(0, 8).arrayBuffer()).getBigUint64(0, true));
  if (length > LONGEST_HEADER) return false;
  return /[{,]\s*"sba_format"|\.sba\.lora_A"/.test(await file.slice(8, 8 + length).text());
}

/** A cut-off bundle has lost its manifest, but should hear what is wrong with it. */
async function isBundle(file) {
  if (!/\.zip$/i.test(file.name)) return false;
  return /\.sba\b/i.test(file.name) || (await file.slice(-ZIP_END).text()).includes("sba-bundle.json");
}

async function send(route, file) {
  checkSize(file.size, (await ask("limits")).bytes);
  return upload(`${route}?${new URLSearchParams({ name: file.name })}`, file);
}

function announce(adapters) {
  const said = adapters.map((one) => `${one.name} ${one.new ? "is in models/sba" : "was here already"}.`);
  if (said.length) tell("success", "Installed", said.join("\n"));
}

async function openAdapter(file) {
  const [graph, place] = [app.canvas.graph, [...app.canvas.graph_mouse]];
  const lacking = (await lookUp(false)).filter(({ answer }) => answer?.error).map(({ id }) => id);
  const adapter = await send("upload_adapter", file);
  announce([adapter]);
  await refreshLists();
  if ((await lookUp()).some(({ id, name }) => lacking.includes(id) && name === adapter.name)) {
    return app.refreshMissingModels({ reloadDefs: false }); // a loader was waiting for this file
  }
  const node = LiteGraph.createNode("SBALoader");
  while (graph.nodes.some(({ pos }) => pos[0] === place[0] && pos[1] === place[1])) {
    place[1] += node.size[1] + 50; // below the others of the same drop
  }
  node.pos = place;
  graph.add(node);
  setValue(node.widgets[0], adapter.name);
  await record(node, adapter.name, { sha256: adapter.sha256 });
}

async function openBundle(file) {
  const { workflow, adapters } = await send("upload_bundle", file);
  announce(adapters);
  await refreshLists();
  await app.loadGraphData(workflow, true, true, file.name.replace(/(\.sba)?\.zip$/i, ""));
  await lookUp();
}

export function acceptSharedFiles() {
  const { handleFile } = app;
  app.handleFile = async function (file, ...rest) {
    const open = (await isAdapter(file)) ? openAdapter : (await isBundle(file)) && openBundle;
    if (!open) return handleFile.call(this, file, ...rest);
    await reporting(`${file.name} was not installed`, () => open(file));
  };
}

export function exportBundle() {
  return reporting("The bundle was not made", async () => {
    const name = app.extensionManager.workflow.activeWorkflow.filename;
    const { workflow } = await app.graphToPrompt();
    const uses = await lookUp(false);
    const broken = uses.find(({ active, answer }) => active && answer?.error);
    if (broken) throw new Error(broken.answer.error);

    const found = uses.filter(({ answer }) => answer?.identity);
    app.extensionManager.spinner = true;
    try {
      const response = await request("export_bundle", { workflow, ...wanted(found) });
      const href = URL.createObjectURL(await response.blob());
      element("a", { href, download: `${name}.sba.zip` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      if (response.headers.get("SBA-Paths-Removed") === "true") {
        tell("info", "Paths removed", "Folders of this computer were named, and are left out.");
      }
    } finally {
      app.extensionManager.spinner = false;
    }
    for (const { node, name, widget } of uses.filter((use) => !found.includes(use))) {
      const why = widget ? `${name ?? "Its file"} is missing` : "Another node chooses its file";
      tell("warn", "An adapter is not in the bundle", `${node.title} #${node.id}: ${why}.`);
    }
  });
}
