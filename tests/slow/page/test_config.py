"""Dropping a kohya training config on SBA Train, in ComfyUI's real frontend."""

import json

from on_page import training
from playwright.sync_api import expect

CONFIG = """
[network]
network_dim = 2
"<b>bold</b>" = true
[training]
max_train_epochs = 1
train_batch_size = 8
optimizer_type = "Prodigy"
learning_rate = 1.0
lr_scheduler = "cosine"
resolution = "64,64"
flip_aug = true
output_name = "from_kohya"
sample_sampler = "euler_a"
sample_prompts = "/kohya/prompts.txt"
"""


def test_a_dropped_config_sets_both_nodes_and_lists_the_rest(tab, tmp_path):
    (path := tmp_path / "config.toml").write_text(CONFIG, "utf-16")
    tab.build(training("before", steps=50))
    before = tab.prompt()
    tab.drop(path, at=tab.point(3))
    expect(tab.toasts).to_contain_text("optimizer_type, learning_rate: A LoRA's rates")
    expect(tab.toasts).to_contain_text("<b>bold</b>: There is no equivalent.")
    expect(tab.toasts).to_contain_text("sample_prompts: Paste")
    changes = {"name": "from_kohya", "steps": 0, "epochs": 1, "rank": 2, "batch_size": 8}
    changes |= {"lr_schedule": "cosine", "preview_sampler": "euler_ancestral"}
    after = tab.prompt()
    assert after["3"]["inputs"] == before["3"]["inputs"] | changes
    assert after["2"]["inputs"] == before["2"]["inputs"] | {"resolution": 64, "flip": True}
    assert "Training for 2 steps" in tab.run()["3"]["text"][0]


def test_json_on_the_panel_another_file_and_a_workflow(new_tab, tmp_path):
    (tab := new_tab()).build(training("before"))
    workflow, path = tab.workflow(), tmp_path / "dropped.json"
    tab.on(3, "void node.disconnectInput(node.findInputSlot('dataset'))")
    box = tab.page.locator(".sba-panel").bounding_box()
    path.write_text(json.dumps({"network_dim": "4", "flip_aug": True, "sample_prompts": "a --s 1"}))
    tab.drop(path, at=(box["x"] + 20, box["y"] + 20))
    expect(tab.toasts).to_contain_text("flip: Another node computes it, or no SBA Dataset")
    inputs = tab.prompt()["3"]["inputs"]
    assert (inputs["rank"], inputs["preview_prompts"]) == (4, "a --s 1")

    path.write_text('{"colour": "red"}')
    tab.drop(path, at=tab.point(3, down=400))  # below the messages
    expect(tab.toasts).to_contain_text("It is no training config")

    path.write_text(json.dumps(workflow))
    tab.drop(path, at=tab.point(3, down=400))
    tab.wait("app.extensionManager.workflow.activeWorkflow.filename.startsWith('dropped')")
