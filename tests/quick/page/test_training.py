"""Training from ComfyUI's real frontend, in Chromium."""

import json
import re

import pytest
import torch
from on_page import LISTED, SWITCH, build, training
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file
from support import DATASET, arm, picture, random_adapter

from harness.environment import ROOT
from harness.graph import MINIATURE, Graph
from sba_core import save_adapter

EXAMPLES = sorted((ROOT / "example_workflows").glob("*.json"))


def test_the_panel_shows_a_finish_a_cached_result_and_a_failure_in_a_subgraph(new_tab):
    tab = new_tab()
    page, state = tab.page, tab.page.locator(".sba-state")
    for _ in range(2):  # the second is another workflow, and comes from ComfyUI's cache
        tab.build(training("finished_on_page", steps=3))
        tab.run()
        expect(state).to_have_text("Finished")
        expect(page.locator(".sba-notes")).to_contain_text("Saved finished_on_page_00001.")
    tab.wait(LISTED, "finished_on_page_00001.safetensors")
    page.click(SWITCH.format("Unsaved"))
    page.locator(SWITCH.format("opened")).first.click()
    expect(page.locator(".sba-report")).to_have_value("Pictures: 16\nBuckets: 16 at 128x128")

    arm(tab.server, "nan", 2)
    tab.choose(3, "seed", 1)
    tab.choose(3, "preview_prompts", "")
    tab.choose(3, "checkpointing", "on")
    tab.on(3, "void app.canvas.setGraph(app.graph.convertToSubgraph(new Set([node])).subgraph)")
    tab.queue()
    expect(state).to_have_text("Failed")
    expect(page.locator(".sba-notes")).to_contain_text("no longer a number at step 2")


def test_a_dropped_folder_is_uploaded_and_checked(tab, tmp_path):
    page, folder = tab.page, tmp_path / "3_Übung & <b>"
    for number in range(110):  # a browser lists a folder a hundred files at a time
        picture(folder / "more" / f"{number}.JPG", colour=(number, 0, 0), caption="初音")
    for name in ("film.mp4", ".DS_Store", "broken.png"):
        (folder / name).write_bytes(b"x")
    tab.build(training("never_trained"))
    report = page.locator(".sba-report")

    tab.drop(folder, at=tab.point(2))
    expect(report).to_have_value(re.compile(r"Pictures: 110.*broken\.png", re.DOTALL))
    expect(tab.toasts).to_contain_text("Left out: film.mp4.")
    chosen = tab.server.base / "input" / tab.prompt()["2"]["inputs"]["folder"]
    assert chosen.name == folder.name
    assert (chosen / "more" / "7.txt").read_text("utf-8") == "初音"
    expect(page.locator(".sba-state")).to_have_text("Not started")

    box = report.bounding_box()
    tab.drop(*sorted(DATASET.iterdir())[:4], at=(box["x"] + 20, box["y"] + 20))
    expect(report).to_have_value("Pictures: 2\nBuckets: 2 at 128x128")
    page.locator(".sba-drop input").set_input_files(DATASET)
    expect(report).to_have_value("Pictures: 16\nBuckets: 16 at 128x128")
    assert len(tab.workflow()["nodes"]) == 3


def test_the_template_browser_lists_the_examples_with_their_thumbnails(new_tab):
    tab = new_tab()
    tab.command("Comfy.BrowseTemplates")
    assert len(EXAMPLES) >= 4
    for example in EXAMPLES:
        thumbnail = tab.page.locator(f"img[alt='{example.stem}']")
        thumbnail.scroll_into_view_if_needed()
        tab.wait("(image) => image.naturalWidth > 100", thumbnail.element_handle())
    tab.page.get_by_text("SBA generate").first.click()
    card, details = tab.page.locator(".sba-card"), tab.page.get_by_text("Just open")
    expect(card.or_(details)).to_be_visible()
    if details.count():  # newer frontends offer the checkpoint first
        details.click()
    expect(card).to_be_visible()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_on_the_miniature_and_keeps_its_values(new_tab, server, unet, example):
    save_adapter(random_adapter(unet), server.base / "models/sba/example.safetensors")
    layer, loras = "unet.up_blocks.1.attentions.1.proj_out", server.base / "models" / "loras"
    lora = {
        f"{layer}.lora_B.weight": torch.ones(64, 2),
        f"{layer}.lora_A.weight": torch.ones(2, 64),
    }
    loras.mkdir(exist_ok=True)
    save_file({key: value / 100 for key, value in lora.items()}, loras / "example.safetensors")
    small = {
        "SBALoadSDXL": {"model_name": MINIATURE},
        "SBALoader": {"adapter_name": "example.safetensors", "strength": 0.5},
        "LoraLoader": {"lora_name": "example.safetensors"},
        "SBADataset": {"flip": True},
        "SBATrain": {"steps": 2, "preview_steps": 1, "seed": 7, "keep_every": 9},
        "EmptyLatentImage": {"width": 64, "height": 64},
        "KSampler": {"steps": 2, "control_after_generate": "fixed"},
    }
    tab, workflow = new_tab(vue=EXAMPLES.index(example) % 2 == 1), json.loads(example.read_bytes())
    tab.open(workflow)
    assert tab.page.evaluate(
        "app.graph.nodes.every((n) => n.type in LiteGraph.registered_node_types)"
    )
    for node in workflow["nodes"]:
        for name, value in small.get(node["type"], {}).items():
            tab.choose(node["id"], name, value)
    before, shown = tab.prompt(), tab.run()
    pictures = [server.file(file) for each in shown.values() for file in each.get("images", ())]
    assert pictures and all(Image.open(path).getbbox() for path in pictures)

    tab.open(tab.workflow(), "reopened")
    assert tab.prompt() == before


def test_every_node_has_a_help_page_that_the_server_sends(new_tab, server):
    tab = new_tab()
    for node in (name for name in server.request("/object_info") if name.startswith("SBA")):
        assert tab.page.request.get(f"{server.url}/extensions/ComfyUI-SBA/docs/{node}.md").ok


def test_a_shared_first_tag_becomes_the_trigger_at_a_click(tab):
    for name in "ab":
        picture(tab.server.base / "input/miku" / f"{name}.png", caption=f"hatsune miku, {name}")
    (graph := Graph()).dataset("miku")
    build(tab, graph)
    tab.run()
    tab.page.get_by_role("button", name='Use "hatsune miku" as the trigger').click()
    assert tab.prompt()["2"]["inputs"]["trigger"] == "hatsune miku"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_makes_up_no_trigger_and_routes_its_prompts_clip(example):
    workflow = json.loads(example.read_bytes())
    kinds = {node["id"]: node["type"] for node in workflow["nodes"]}
    assert "zwx" not in json.dumps(workflow)
    for _, source, _, target, _, kind in workflow["links"]:
        if kind == "CLIP" and kinds[target] == "CLIPTextEncode":
            assert kinds[source] in ("SBALoader", "SBATrain")
