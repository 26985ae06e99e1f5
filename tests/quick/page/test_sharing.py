"""Loading and sharing adapters from ComfyUI's real frontend, in Chromium."""

import getpass
import json
import zipfile

import torch
from on_page import build, export, generating, loaders, made, pixels, sha256
from playwright.sync_api import expect
from safetensors.torch import save_file
from support import DATASET

from harness.graph import Graph
from harness.server import running_server


def test_the_file_menu_offers_the_export(new_tab):
    tab = new_tab()
    tab.settle()
    tab.page.locator(".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]").click()
    tab.page.get_by_role("menuitem", name="File", exact=True).get_by_text("File").hover()
    with tab.page.expect_download() as download:
        tab.page.get_by_text("Export with SBA adapters").dispatch_event("click")
    assert download.value.suggested_filename == "Unsaved Workflow.sba.zip"


def test_train_here_drop_the_bundle_there_and_get_the_same_pixels(new_tab, write_adapter, tmp_path):
    here, graph = new_tab(), Graph()
    graph.train(graph.dataset(trigger="zwx"), "travelling", steps=20, lr=0.01)
    here.build(graph)
    here.run()
    other, name = write_adapter(), "travelling_00001.safetensors"
    build(here, generating(name))
    alone = made(here)

    # Two instances of one subgraph, each with its own choice for the loader inside.
    here.on(
        2,
        """(() => {
            const { subgraph, node: first } = app.graph.convertToSubgraph(new Set([node]));
            const [inner] = subgraph.nodes;
            const input = inner.inputs.find(({ name }) => name === "adapter_name");
            subgraph.addInput("adapter_name", input.type).connect(input, inner);
            const second = app.graph.add(LiteGraph.createNode(subgraph.id));
            second.widgets.find(({ name }) => name === "adapter_name").value = given;
            first.connect(0, second, 0);
            second.connect(0, app.graph.findNodesByType("KSampler")[0], 0);
            const note = app.graph.add(LiteGraph.createNode("Note"));
            note.widgets[0].value = "C:\\\\Users\\\\ann\\\\a";
        })()""",
        other.name,
    )
    expected, bundle = made(here), export(here, tmp_path)
    assert pixels(expected) != pixels(alone)
    with zipfile.ZipFile(bundle) as archive:
        adapters = {f"adapters/{name}", f"adapters/{other.name}"}
        assert set(archive.namelist()) == {"sba-bundle.json", "workflow.json", *adapters}
    private = str(here.server.base), "Users", f"/{getpass.getuser()}/"
    assert not any(text.encode() in bundle.read_bytes() for text in private)

    (base := tmp_path / "there").mkdir()
    with running_server(base, "--cpu") as empty:
        there = new_tab(empty, vue=True)
        there.drop(bundle)
        there.wait("app.graph.nodes.filter((node) => node.isSubgraphNode()).length === 2")
        assert pixels(made(there)) == pixels(expected)

        # Where the name is taken, the bundle's file gets another, and the workflow follows it.
        theirs = write_adapter(tmp_path).replace(base / "models" / "sba" / name).read_bytes()
        there.command("Comfy.NewBlankWorkflow")
        there.drop(bundle)
        expect(there.toasts).to_contain_text("travelling_00001_2.safetensors here")
        assert pixels(made(there)) == pixels(expected)
        assert (base / "models" / "sba" / name).read_bytes() == theirs
        there.page.close()


def test_a_dropped_adapter_gets_a_loader_whose_card_shows_only_text(tab, write_adapter, tmp_path):
    page, markup = tab.page, '<img src=x onerror="window.hacked=1">'
    tab.build(generating("none.safetensors"))
    metadata = {"sba_trigger": markup, "sba_base_model": markup, "modelspec.title": markup}
    metadata |= {"modelspec.thumbnail": "https://example.com/a.png"}
    path = write_adapter(tmp_path, workflow=json.dumps(tab.workflow()), **metadata)
    tab.command("Comfy.NewBlankWorkflow")
    tab.drop(path, at=(400, 300))

    card = page.locator(".sba-card")
    expect(card).to_contain_text(f"Rank 4 · 3 basesBase model: {markup}")
    assert (tab.server.base / "models" / "sba" / path.name).read_bytes() == path.read_bytes()
    assert [each["adapter_name"] for each in loaders(tab)] == [path.name]
    assert not card.locator("img").count() and not page.evaluate("window.hacked")
    assert not [url for url in tab.elsewhere if "example.com" in url]

    tab.context.grant_permissions(["clipboard-read"])
    card.get_by_text("Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == markup
    card.get_by_text("Open workflow").click()
    tab.wait("app.graph.findNodesByType('KSampler').length")


def test_a_choice_is_one_step_to_undo_and_an_older_workflow_gains_its_hash(new_tab, write_adapter):
    tab, first, second = (
        new_tab(),
        write_adapter(sba_trigger="first"),
        write_adapter(sba_trigger="second"),
    )
    trigger = tab.page.locator(".sba-trigger")
    build(tab, generating(first.name))
    workflow = tab.workflow()
    (loader,) = (node for node in workflow["nodes"] if node["type"] == "SBALoader")
    del loader["widgets_values"][2:]
    tab.open(workflow, "older")
    assert sha256(first) in loaders(tab)[0]["hashes"]

    tab.choose(2, "adapter_name", second.name)
    for command, shown in (
        ("", "second"),
        ("Undo", "first"),
        ("Redo", "second"),
        ("Undo", "first"),
    ):
        if command:
            tab.command(f"Comfy.{command}")
        expect(trigger).to_have_value(shown)
        tab.page.mouse.click(900, 800)

    tab.on(2, "void app.graph.add(LiteGraph.createNode('PrimitiveNode')).connect(0, node, 2)")
    tab.page.evaluate(
        "(name) => void (app.graph.findNodesByType('PrimitiveNode')[0].widgets[0].value = name)",
        second.name,
    )
    assert sha256(second) in loaders(tab)[0]["hashes"]


def test_other_files_behave_as_before_and_bad_ones_say_why(new_tab, write_adapter, tmp_path):
    tab = new_tab()
    toasts, before = tab.toasts, set(tab.server.base.glob("models/sba/*"))
    tab.build(generating("none.safetensors"))
    workflow = json.dumps(tab.workflow())
    save_file(
        {"a.lora_A": torch.ones(1)}, lora := tmp_path / "a.safetensors", {"workflow": workflow}
    )
    tab.command("Comfy.NewBlankWorkflow")
    tab.drop(lora)
    tab.wait("app.graph.findNodesByType('KSampler').length")
    tab.command("Comfy.NewBlankWorkflow")
    tab.drop(next(DATASET.glob("*.png")))
    tab.wait("app.graph.findNodesByType('LoadImage').length")

    with zipfile.ZipFile(other := tmp_path / "other.zip", "w") as archive:
        archive.writestr("a.txt", "a")
    (cut := write_adapter(tmp_path)).write_bytes(cut.read_bytes()[:-9])
    (half := tmp_path / "half.sba.zip").write_bytes(other.read_bytes()[:30])
    for path, message in [
        (other, "Unable to find workflow in other.zip"),
        (cut, f"{cut.name} is cut off"),
        (half, "The bundle is cut off"),
    ]:
        tab.drop(path, at=(300, 800))
        expect(toasts).to_contain_text(message)
    assert set(tab.server.base.glob("models/sba/*")) == before
