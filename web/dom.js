/** Building the widgets. Strings only ever become text nodes, so no file can supply markup. */
import { app } from "../../scripts/app.js";

/** `tag` may end in a class, as in "div.sba-row". Children that are false or empty are left out. */
export function element(tag, properties = {}, ...children) {
  const [name, className] = tag.split(".");
  const made = Object.assign(document.createElement(name), className && { className }, properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function button(label, title, onclick) {
  return element("button", { type: "button", title, onclick }, label);
}

/** Added after the inputs and never saved, so that their values do not shift. */
export function addWidget(node, name, content, least, most = () => undefined) {
  content.classList.add("sba");
  content.style.setProperty("--sba-least", `${least}px`);
  const margin = 6;
  const widget = node.addDOMWidget(name, `sba_${name}`, content, {
    serialize: false,
    margin,
    getMinHeight: () => least + 2 * margin,
    getMaxHeight: () => most() && most() + 2 * margin,
  });
  widget.serialize = false;
  // ComfyUI asks the canvas which node a file is over, and the canvas cannot see through a widget.
  content.addEventListener("dragover", (event) => event.preventDefault());
  content.addEventListener("drop", () => (app.dragOverNode = node));
}
