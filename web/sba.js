import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const REPORTING_NODES = new Set(["SBADataset", "SBATrain", "SBASave"]);

/** Show what the node reports. Added last and never saved, so that widget values do not shift. */
function addReport(node) {
  const box = document.createElement("textarea");
  box.className = "comfy-multiline-input sba-report";
  box.readOnly = true;
  box.placeholder = "The result appears here after a run.";
  const widget = node.addDOMWidget("report", "sba_report", box, {
    serialize: false,
    getMinHeight: () => 70,
  });
  widget.serialize = false;

  const onExecuted = node.onExecuted;
  node.onExecuted = function (output) {
    onExecuted?.call(this, output);
    box.value = output.text?.join("\n") ?? "";
  };
}

app.registerExtension({
  name: "SBA",
  nodeCreated(node) {
    if (REPORTING_NODES.has(node.comfyClass)) addReport(node);
  },
  setup() {
    // Put a newly saved adapter in SBA Loader's list.
    api.addEventListener("executed", ({ detail }) => {
      if (detail.output?.sba_saved) app.refreshComboInNodes();
    });
  },
});
