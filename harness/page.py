"""ComfyUI's real frontend in Chromium, driven as a user would drive it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, ConsoleMessage, sync_playwright

from .graph import Graph
from .server import Server

_NODE = "(id) => app.canvas.graph.getNodeById(id)"
_READY = "window.app?.extensionManager?.workflow.activeWorkflow && !app.extensionManager.spinner"


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=shutil.which("chromium")))
        browser.close()


class Tab:
    """`errors` gathers uncaught errors, and whatever the console says about the pack."""

    def __init__(
        self, browser: Browser, server: Server, vue: bool = False, theme: str = "dark", **view: Any
    ) -> None:
        self.server, self.errors, self.elsewhere = server, list[str](), list[str]()
        settings = {"Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": theme}
        quiet = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False}
        server.request("/settings", settings | quiet)
        self.context = browser.new_context(**{"viewport": {"width": 1600, "height": 1000}, **view})
        self.page = page = self.context.new_page()
        self.toasts = page.locator(".p-toast, [data-testid=toast-viewport]").first
        page.on("pageerror", lambda error: self.errors.append(f"{error}\n{error.stack}"))
        page.on("console", self._heard)
        page.route(lambda url: not url.startswith(server.url), self._refuse)
        page.goto(server.url)
        self.wait(_READY)

    def _heard(self, message: ConsoleMessage) -> None:
        said = f"{message.text} {message.location['url']}"
        refused = "status of 400" in said  # the browser logs each refusal that a test asks for
        if message.type in ("error", "warning") and "sba" in said.lower() and not refused:
            self.errors.append(said)

    def _refuse(self, route: Any) -> None:
        self.elsewhere.append(route.request.url)
        route.abort()

    def wait(self, condition: str, given: Any = None, seconds: float = 30) -> None:
        self.page.wait_for_function(condition, arg=given, timeout=1000 * seconds, polling=50)

    def settle(self) -> None:
        """Until it has faded out, ComfyUI's spinner takes every click and drop."""
        self.page.locator(".p-blockui-mask").wait_for(state="detached")

    def reload(self) -> None:
        self.page.reload()
        self.wait(_READY)

    def command(self, name: str) -> None:
        self.page.evaluate("(name) => app.extensionManager.command.execute(name)", name)

    def open(self, workflow: Any, name: str = "opened") -> None:
        self.page.evaluate("([w, n]) => app.loadGraphData(w, true, true, n)", [workflow, name])

    def build(self, graph: Graph) -> None:
        """In a new tab of ComfyUI's, in rows of three, with the graph's own node ids."""
        self.page.evaluate("(nodes) => app.loadApiJson(nodes, 'built')", graph.nodes)
        self.wait("app.extensionManager.workflow.activeWorkflow.filename.startsWith('built')")
        workflow = self.workflow() | {"id": self.page.evaluate("crypto.randomUUID()")}
        for node in workflow["nodes"]:
            row, column = divmod(int(node["id"]) - 1, 3)
            node["pos"] = [100 + 490 * column, 150 + 900 * row]
        workflow["extra"]["ds"] = {"scale": 1, "offset": [0, 0]}
        self.open(workflow)

    def workflow(self) -> Any:
        return self.page.evaluate("async () => (await app.graphToPrompt()).workflow")

    def prompt(self) -> Any:
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def on(self, node: Any, code: str, given: Any = None) -> Any:
        """Evaluate `code`, in which `node` is the node of that id, and `given` is passed on."""
        source = f"([id, given]) => {{ const node = ({_NODE})(id); return {code}; }}"
        return self.page.evaluate(source, [node, given])

    def choose(self, node: Any, name: str, value: Any) -> None:
        code = """node.widgets.find((w) => w.name === given[0])
            .setValue(given[1], { node, canvas: app.canvas })"""
        self.on(node, code, [name, value])

    def point(self, node: Any, down: float = 10) -> tuple[float, float]:
        """On the screen: halfway across a node, and `down` from its top."""
        code = "app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + given])"
        x, y = self.on(node, code, down)
        return x, y

    def drop(self, *paths: Path, at: tuple[float, float] = (700, 600)) -> None:
        """Through the browser's own drag and drop, as from a file manager."""
        self.settle()
        session = self.context.new_cdp_session(self.page)
        data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "dragOver", "drop"):
            event = {"type": kind, "x": at[0], "y": at[1], "data": data}
            session.send("Input.dispatchDragEvent", event)

    def queue(self) -> str:
        with self.page.expect_response("**/api/prompt") as answer:
            self.command("Comfy.QueuePrompt")
        assert answer.value.ok, answer.value.text()
        return str(answer.value.json()["prompt_id"])

    def run(self) -> dict[str, Any]:
        return self.server.wait(self.queue())
