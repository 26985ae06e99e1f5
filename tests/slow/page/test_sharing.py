"""Adapters that are renamed, missing or large, in ComfyUI's real frontend."""

import pytest
import torch
from on_page import LOADERS, build, export, generating, loaders, made, pixels, sha256
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file


def test_a_workflow_in_a_picture_finds_its_adapter_by_content(tab, write_adapter, tmp_path):
    page, card = tab.page, tab.page.locator(".sba-card")
    first, second = write_adapter(sba_trigger="first"), write_adapter(sba_trigger="second")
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
