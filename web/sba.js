import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

/** The nodes that report, and the room that each leaves for a picture. */
const REPORTING_NODES = new Map([
  ["SBADataset", 400],
  ["SBATrain", 320],
  ["SBASave", 0],
]);
const WIDTH = 420;

/** Show what the node reports. Added last and never saved, so that widget values do not shift. */
function addReport(node) {
  const box = document.createElement("textarea");
  box.className = "comfy-multiline-input sba-report";
  box.readOnly = true;
  box.placeholder = "The result appears here after a run.";
  const widget = node.addDOMWidget("report", "sba_report", box, {
    serialize: false,
    getMinHeight: () => 70,
    getMaxHeight: () => (node.imgs?.length ? 160 : undefined),
  });
  widget.serialize = false;

  const onExecuted = node.onExecuted;
  node.onExecuted = function (output) {
    onExecuted?.call(this, output);
    delete app.nodePreviewImages[node.id]; // or the last live picture would hide the final ones
    box.value = output.text?.join("\n") ?? "";
  };
}

/** Unless told, the canvas renderer shows advanced widgets, and leaves a gap where it hides them. */
function hideAdvanced(node) {
  for (const widget of node.widgets) widget.advanced = widget.options.advanced;
  const all = node.getLayoutWidgets;
  node.getLayoutWidgets = () => all.call(node).filter((w) => !w.advanced || node.showAdvanced);
}

app.registerExtension({
  name: "SBA",
  nodeCreated(node) {
    if (!REPORTING_NODES.has(node.comfyClass)) return;
    hideAdvanced(node);
    addReport(node);
    node.setSize([WIDTH, node.computeSize()[1] + REPORTING_NODES.get(node.comfyClass)]);
  },
  setup() {
    // Put a newly saved adapter in SBA Loader's list.
    api.addEventListener("executed", ({ detail }) => {
      if (detail.output?.sba_saved) app.refreshComboInNodes();
    });
  },
});
