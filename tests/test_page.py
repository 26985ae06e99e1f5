"""The pack in ComfyUI's real frontend, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

BUILD = """() => {
    const { graph } = window.app;
    graph.clear();
    const [load, dataset, train, loader] = ["SBALoadSDXL", "SBADataset", "SBATrain", "SBALoader"]
        .map((type, index) => {
            const node = graph.add(LiteGraph.createNode(type));
            node.pos = [100 + 450 * index, 150];
            return node;
        });
    const set = (node, name, value) => (node.widgets.find((w) => w.name === name).value = value);
    set(load, "model_name", "demo/mini_sdxl");
    set(dataset, "folder", "demo/dataset");
    set(dataset, "trigger", "<b>zwx</b>");
    set(train, "name", "from_page");
    set(train, "steps", 3);
    set(train, "preview_prompts", "a red circle");
    set(train, "preview_steps", 1);
    for (const slot of [0, 1, 2]) load.connect(slot, train, slot);
    dataset.connect(0, train, 3);
}"""
SHEET_IS_ON_ITS_NODE = """() => {
    const [node] = window.app.graph.findNodesByType("SBADataset");
    const { y, computedHeight } = node.widgets.at(-1);
    return node.imgs?.length && computedHeight > 250 && y + computedHeight <= node.size[1] + 1;
}"""
PROMPT = "async () => (await window.app.graphToPrompt()).output"


@pytest.fixture
def page(server):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1500, "height": 800})
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        server.request("/settings", {"Comfy.TutorialCompleted": True})
        page.goto(server.url)
        page.wait_for_function("window.app?.graph?.nodes && window.app.extensionManager")
        page.wait_for_function("window.app.extensionManager.workflow.activeWorkflow")
        yield page
        browser.close()


def test_training_from_the_page(page, server, tmp_path):
    errors = []
    page.on("pageerror", errors.append)
    page.evaluate(BUILD)
    before = page.evaluate(PROMPT)
    page.evaluate("window.app.queuePrompt(0)")

    reports = page.locator(".sba-report")
    expect(reports.first).to_have_value("Pictures: 16\nBuckets: 16 at 128x128", timeout=60_000)
    page.wait_for_function(SHEET_IS_ON_ITS_NODE)
    page.wait_for_function(
        """window.app.graph.findNodesByType("SBALoader")[0].widgets[0].options.values
            .includes("from_page_00001.safetensors")"""
    )
    assert reports.last.input_value().startswith("Saved from_page_00001.safetensors")
    page.wait_for_function('window.app.graph.findNodesByType("SBATrain")[0].imgs?.length === 2')
    page.screenshot(path=tmp_path / "page.png")

    # Neither a run nor saving and reopening moves a value: the seed stays, and so does the rate.
    page.evaluate(
        "window.app.loadGraphData(JSON.parse(JSON.stringify(window.app.graph.serialize())))"
    )
    after = page.evaluate(PROMPT)
    (train,) = (key for key, node in before.items() if node["class_type"] == "SBATrain")
    assert after[train]["inputs"] == before[train]["inputs"]
    assert after[train]["inputs"]["lr"] == 5e-4
    assert page.request.get(f"{server.url}/extensions/ComfyUI-SBA/docs/SBATrain.md").ok
    assert not errors
