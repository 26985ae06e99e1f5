"""Loading and sharing adapters from ComfyUI's real frontend, in Chromium."""

import getpass
import hashlib
import json
import zipfile
from itertools import count

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file
from support import DATASET, random_adapter

from harness.graph import Graph
from harness.server import running_server
from sba_core import save_adapter

SEEDS = count(200)
LOADERS = "app.graph.findNodesByType('SBALoader')"
expect.set_options(timeout=30_000)


@pytest.fixture
def write(shared_pipeline, server):
    """An adapter like no other, by default among the server's."""

    def write(folder=server.base / "models" / "sba", **metadata):
        path = folder / f"shared_{(seed := next(SEEDS))}.safetensors"
        save_adapter(random_adapter(shared_pipeline.unet, seed), path, metadata)
        return path

    return write


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def generating(name):
    graph = Graph()
    latent = graph.sample(graph.load_adapter(name)[0], "zwx, a red circle", size=64, steps=3)
    images = graph.add("VAEDecode", samples=latent, vae=graph.vae)[0]
    graph.add("SaveImage", images=images, filename_prefix="shared")
    return graph


def build(tab, graph):
    tab.command("Comfy.RefreshNodeDefinitions")
    tab.build(graph)
    for key, node in graph.nodes.items():
        if node["class_type"] == "KSampler":
            tab.choose(key, "control_after_generate", "fixed")


def made(tab):
    (shown,) = (each for each in tab.run().values() if "text" not in each)
    return tab.server.file(shown["images"][0])


def pixels(path):
    return Image.open(path).tobytes()


def loaders(tab):
    nodes = tab.prompt().values()
    return [node["inputs"] for node in nodes if node["class_type"] == "SBALoader"]


def export(tab, folder):
    with tab.page.expect_download() as download:
        tab.command("SBA.ExportBundle")
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_the_file_menu_offers_the_export(new_tab):
    tab = new_tab()
    tab.settle()
    tab.page.locator(".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]").click()
    tab.page.get_by_role("menuitem", name="File", exact=True).get_by_text("File").hover()
    with tab.page.expect_download() as download:
        tab.page.get_by_text("Export with SBA adapters").dispatch_event("click")
    assert download.value.suggested_filename == "Unsaved Workflow.sba.zip"


def test_train_here_drop_the_bundle_there_and_get_the_same_pixels(new_tab, write, tmp_path):
    here, graph = new_tab(), Graph()
    graph.train(graph.dataset(trigger="zwx"), "travelling", steps=20, lr=0.01)
    here.build(graph)
    here.run()
    other, name = write(), "travelling_00001.safetensors"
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
    with running_server(base) as empty:
        there = new_tab(empty, vue=True)
        there.drop(bundle)
        there.wait("app.graph.nodes.filter((node) => node.isSubgraphNode()).length === 2")
        assert pixels(made(there)) == pixels(expected)

        # Where the name is taken, the bundle's file gets another, and the workflow follows it.
        theirs = write(tmp_path).replace(base / "models" / "sba" / name).read_bytes()
        there.command("Comfy.NewBlankWorkflow")
        there.drop(bundle)
        expect(there.toasts).to_contain_text("travelling_00001_2.safetensors here")
        assert pixels(made(there)) == pixels(expected)
        assert (base / "models" / "sba" / name).read_bytes() == theirs
        there.page.close()


def test_a_dropped_adapter_gets_a_loader_whose_card_shows_only_text(tab, write, tmp_path):
    page, markup = tab.page, '<img src=x onerror="window.hacked=1">'
    tab.build(generating("none.safetensors"))
    metadata = {"sba_trigger": markup, "sba_base_model": markup, "modelspec.title": markup}
    metadata |= {"modelspec.thumbnail": "https://example.com/a.png"}
    path = write(tmp_path, workflow=json.dumps(tab.workflow()), **metadata)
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


def test_a_workflow_in_a_picture_finds_its_adapter_by_content(tab, write, tmp_path):
    page, card = tab.page, tab.page.locator(".sba-card")
    first, second = write(sba_trigger="first"), write(sba_trigger="second")
    build(tab, generating(second.name))
    expect(card.locator("input")).to_have_value("second")
    tab.choose(2, "adapter_name", first.name)
    expect(card.locator("input")).to_have_value("first")
    card.get_by_text("Source…").click()
    page.get_by_role("dialog").get_by_role("textbox").fill("https://example.com/first")
    page.keyboard.press("Enter")
    tab.wait(f"{LOADERS}[0].widgets[2].value.includes('example.com')")
    picture, digest = made(tab), sha256(first)
    for kind in ("workflow", "prompt"):
        assert digest in Image.open(picture).info[kind]
        assert sha256(second) not in Image.open(picture).info[kind]

    def reopen():
        tab.command("Comfy.NewBlankWorkflow")
        expect(card).to_have_count(0)
        tab.drop(picture)

    (folder := first.parent / first.stem).mkdir()
    moved = first.rename(folder / "renamed.safetensors")
    reopen()
    expect(card.locator("input")).to_have_value("first")
    assert loaders(tab)[0]["adapter_name"] == f"{folder.name}/renamed.safetensors"
    assert not page.get_by_text("missing model", exact=False).count()
    assert pixels(made(tab)) == pixels(picture)

    away = moved.rename(tmp_path / "downloaded.safetensors")
    reopen()
    for text in (f"no adapter named {first.name}", digest, "Source: https://example.com/first"):
        expect(card).to_contain_text(text)
    assert card.locator("a").get_attribute("href") == "https://example.com/first"
    tab.drop(away, at=(300, 700))
    expect(card.locator("input")).to_have_value("first")  # and there is still only one card

    (first.parent / loaders(tab)[0]["adapter_name"]).unlink()
    second.rename(first)
    reopen()
    expect(card).to_contain_text("is not the one that this workflow was made with")
    with pytest.raises(AssertionError, match="is not the one"):
        tab.queue()
    tab.command("SBA.ExportBundle")
    expect(tab.toasts).to_contain_text("The bundle was not made")
    card.get_by_text("Use this file anyway").click()
    expect(card.locator("input")).to_have_value("second")
    assert pixels(made(tab)) != pixels(picture)
    assert not [url for url in tab.elsewhere if "example.com" in url]


def test_a_choice_is_one_step_to_undo_and_an_older_workflow_gains_its_hash(new_tab, write):
    tab, first, second = new_tab(), write(sba_trigger="first"), write(sba_trigger="second")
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

    tab.on(2, "void app.graph.add(LiteGraph.createNode('PrimitiveNode')).connect(0, node, 1)")
    tab.page.evaluate(
        "(name) => void (app.graph.findNodesByType('PrimitiveNode')[0].widgets[0].value = name)",
        second.name,
    )
    assert sha256(second) in loaders(tab)[0]["hashes"]


def test_other_files_behave_as_before_and_bad_ones_say_why(new_tab, write, tmp_path):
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
    (cut := write(tmp_path)).write_bytes(cut.read_bytes()[:-9])
    (half := tmp_path / "half.sba.zip").write_bytes(other.read_bytes()[:30])
    for path, message in [
        (other, "Unable to find workflow in other.zip"),
        (cut, f"{cut.name} is cut off"),
        (half, "The bundle is cut off"),
    ]:
        tab.drop(path, at=(300, 800))
        expect(toasts).to_contain_text(message)
    assert set(tab.server.base.glob("models/sba/*")) == before


def test_an_adapter_over_comfyuis_upload_limit_travels_both_ways(new_tab, tmp_path):
    shapes = {"lora_A": (16, 10**6), "lora_B": (10**6, 16), "basis_bank": (4, 16, 16)}
    shapes |= {"gate.weight": (4, 2560), "gate.bias": (4,)}
    tensors = {f"wide.sba.{name}": torch.rand(shape) for name, shape in shapes.items()}
    save_file(tensors, path := tmp_path / "large.safetensors", {"sba_format": "1"})
    assert path.stat().st_size > 122 * 10**6
    tab = new_tab()
    installed = tab.server.base / "models" / "sba" / path.name
    tab.command("Comfy.NewBlankWorkflow")
    for _ in range(2):
        tab.drop(path, at=(400, 300))
        expect(tab.page.locator(".sba-card")).to_contain_text("Rank 16")
        assert sha256(installed) == sha256(tmp_path / installed.name)
        path = export(tab, tmp_path)
        installed.unlink()
        tab.command("Comfy.NewBlankWorkflow")
        expect(tab.page.locator(".sba-card")).to_have_count(0)
