import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addCard } from "./card.js";
import { acceptConfig } from "./config.js";
import { acceptPictures } from "./dataset.js";
import { element } from "./dom.js";
import { lookUpAfterLoading, refreshLists, watchLoaders } from "./loaders.js";
import { addPanel, showRuns, watchRuns } from "./panel.js";
import { addReport, restoreReports } from "./report.js";
import { acceptSharedFiles, exportBundle } from "./sharing.js";
import { showUsage, watchUsage } from "./usage.js";

/** What each node gains, and the room that it leaves for a picture. */
const NODES = {
  SBADataset: { additions: [acceptPictures, addReport], width: 420, room: 360 },
  SBATrain: { additions: [acceptConfig, addPanel], width: 460, room: 60 },
  SBASave: { additions: [addReport], width: 420, room: 0 },
  SBAInspect: { additions: [addReport], width: 460, room: 380 },
  SBAExportLoRA: { additions: [addReport], width: 420, room: 30 },
  SBAApply: { additions: [], width: 280, room: 0 },
  SBALoader: { additions: [addCard], width: 420, room: 0 },
};
const EXPORT = "SBA.ExportBundle";

/** Unless told, the canvas renderer shows advanced widgets, and leaves a gap where it hides them. */
function hideAdvanced(node) {
  for (const widget of node.widgets) widget.advanced = widget.options.advanced;
  const all = node.getLayoutWidgets;
  node.getLayoutWidgets = () => all.call(node).filter((w) => !w.advanced || node.showAdvanced);
}

app.registerExtension({
  name: "SBA",
  commands: [
    { id: EXPORT, label: "Export with SBA adapters", icon: "pi pi-box", function: exportBundle },
  ],
  menuCommands: [{ path: ["File"], commands: [EXPORT] }],

  init() {
    const href = new URL("sba.css", import.meta.url);
    document.head.append(element("link", { rel: "stylesheet", href }));
  },
  setup() {
    watchLoaders();
    watchRuns();
    watchUsage();
    acceptSharedFiles();
    api.addEventListener("executed", ({ detail }) => detail.output?.sba_saved && refreshLists());
  },
  nodeCreated(node) {
    if (!Object.hasOwn(NODES, node.comfyClass)) return;
    const { additions, width, room } = NODES[node.comfyClass];
    hideAdvanced(node);
    for (const add of additions) add(node);
    node.setSize([width, node.computeSize()[1] + room]);
  },
  afterConfigureGraph() {
    showRuns();
    showUsage();
    return lookUpAfterLoading();
  },
  refreshComboInNodes() {
    lookUpAfterLoading(); // not awaited: a look-up may be what asked for the lists
  },
  onNodeOutputsUpdated: restoreReports,
});
