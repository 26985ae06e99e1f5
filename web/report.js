/** The text that a node reports. */
import { app } from "../../scripts/app.js";
import { addWidget, button, element } from "./dom.js";
import { placesOf, setValue } from "./graph.js";

const reporting = new Set(); // the types of node

function triggerOffer(node, tag) {
  const offer = button(`Use "${tag}" as the trigger`, "Every caption starts with it", () => {
    const widget = node.widgets.find(({ name }) => name === "trigger");
    setValue(widget, tag);
    offer.remove();
  });
  return offer;
}

export function addReport(node) {
  reporting.add(node.comfyClass);
  const box = element("textarea.sba-report", {
    readOnly: true,
    placeholder: "The result appears here after a run.",
  });
  const content = element("div.sba-column", {}, box);
  addWidget(node, "report", content, 90, () => (node.imgs?.length ? 130 : undefined));
  node.showReport = (output) => {
    box.value = output?.text?.join("\n") ?? "";
    const [tag] = output?.sba_trigger ?? [];
    content.replaceChildren(box, ...(tag ? [triggerOffer(node, tag)] : []));
  };

  const { onExecuted } = node;
  node.onExecuted = function (output) {
    onExecuted?.call(this, output);
    this.showReport(output);
  };
}

/** ComfyUI keeps each tab's outputs, and builds its nodes anew. */
export function restoreReports(outputs) {
  for (const { node } of [...reporting].flatMap((type) => [...placesOf(type)])) {
    node.showReport(outputs[node.graph === app.rootGraph ? node.id : `${node.graph.id}:${node.id}`]);
  }
}
