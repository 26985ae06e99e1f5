import os
import random

import pytest
import torch
from blake3 import blake3
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import random_adapter, same_weights, stir, unet_inputs
from torch.testing import assert_close

from sba_core import SBAError, apply_adapter, load_adapter, save_adapter
from sba_core.adapter.file import read_metadata
from sba_core.privacy import without_paths
from sba_core.sharing.staging import staged

LAYER = "mid_block.attentions.0.proj_in"


@pytest.fixture
def saved(unet, tmp_path):
    save_adapter(random_adapter(unet), path := tmp_path / "a.safetensors", {"sba_trigger": "ü"})
    return path


def test_the_file_is_format_1(saved):
    with safe_open(saved, "pt") as file:
        metadata = file.metadata()
    data = b"".join(tensor.numpy().tobytes() for _, tensor in sorted(load_file(saved).items()))
    checksum = blake3(data).hexdigest()
    assert metadata == {"sba_format": "1", "sba_trigger": "ü", "sba_checksum": checksum}
    layer = {key: t for key, t in load_file(saved).items() if key.startswith(LAYER)}
    assert {key: tuple(t.shape) for key, t in layer.items()} == {
        f"{LAYER}.sba.lora_A": (4, 64),
        f"{LAYER}.sba.lora_B": (64, 4),
        f"{LAYER}.sba.basis_bank": (3, 4, 4),
        f"{LAYER}.sba.gate.weight": (3, 256 + 32),
        f"{LAYER}.sba.gate.bias": (3,),
    }
    assert {t.dtype for t in layer.values()} == {torch.float32}


def test_the_tensors_alone_give_the_output_of_a_centred_adapter(unet, tmp_path):
    adapter = random_adapter(unet, inject_into_ffn=True, inject_into_resnet=True)
    adapter.gate_centre += torch.randn(288)
    save_adapter(adapter, tmp_path / "new" / "a.safetensors")
    outputs = []
    for each in (adapter, load_adapter(tmp_path / "new" / "a.safetensors")):
        with apply_adapter(unet, each):
            outputs.append(unet(**unet_inputs()).sample)
    assert_close(*outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("damage", [bytes(5000), bytes(4), b"\x01\x02\x03\x3c"])
def test_a_file_with_a_damaged_tail_is_refused_when_loaded_or_installed(saved, damage):
    saved.write_bytes(saved.read_bytes()[: -len(damage)] + damage)
    for use in (load_adapter, lambda path: staged(path.name, path)):
        with pytest.raises(SBAError, match=r"a\.safetensors is damaged: .* checksum"):
            use(saved)
    saved.unlink()  # which Windows refuses while the file is open


def test_a_checksum_neither_follows_the_adapter_nor_refuses_a_converted_file(saved):
    adapter = stir(load_adapter(saved))
    assert "sba_checksum" not in adapter.metadata
    save_adapter(adapter, further := saved.with_stem("further"))
    assert same_weights(load_adapter(further), adapter)
    halved = {key: tensor.half() for key, tensor in load_file(saved).items()}
    save_file(halved, small := saved.with_stem("small"), read_metadata(saved))
    assert load_adapter(small).rank == 4


def test_one_layer_in_16_bits_is_a_valid_file(saved, unet):
    kept = {key: t.half() for key, t in load_file(saved).items() if key.startswith(LAYER)}
    save_file(kept, path := saved.with_name("b.safetensors"), {"sba_format": "1"})
    base = unet(**unet_inputs()).sample
    apply_adapter(unet, load_adapter(path))
    assert not torch.equal(unet(**unet_inputs()).sample, base)


@pytest.mark.parametrize(
    ("change", "version", "message"),
    [
        ({}, "3", "format '3'.*Update"),
        ({}, None, "lost its sba_format"),
        ({f"{LAYER}.sba.alpha": torch.ones(1)}, "1", "does not have: .*sba.alpha"),
        ({f"{LAYER}.sba.lora_B": None}, "1", "lora_B is missing"),
        ({f"{LAYER}.sba.lora_B": torch.ones(64, 5)}, "1", r"lora_B has the shape \[64, 5\]"),
        ({f"{LAYER}.sba.lora_A": torch.ones(4)}, "1", r"lora_A has the shape \[4\]"),
        ({f"{LAYER}.sba.lora_A": torch.ones(4, 0)}, "1", r"lora_A has the shape \[4, 0\]"),
        ({f"{LAYER}.sba.gate.bias": torch.ones(3).long()}, "1", "as I64"),
        ({f"{LAYER}.sba.gate.bias": torch.full([3], torch.nan)}, "1", "NaN"),
    ],
)
def test_a_faulty_adapter_is_refused_by_name(saved, change, version, message):
    tensors = {key: t for key, t in {**load_file(saved), **change}.items() if t is not None}
    save_file(
        tensors, path := saved.with_name("b.safetensors"), version and {"sba_format": version}
    )
    with pytest.raises(SBAError, match=f"b.safetensors .*{message}"):
        load_adapter(path)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("lora_unet_mid_block_attentions_0_proj_in.lora_down.weight", "is a LoRA.*Load LoRA"),
        (f"unet.{LAYER}.lora_A.weight", "is a LoRA"),
        ("model.diffusion_model.out.0.weight", "is a checkpoint"),
        ("clip_g", "is not an SBA"),
    ],
)
def test_other_kinds_of_file_are_named(tmp_path, key, message):
    save_file({key: torch.ones(2, 2)}, tmp_path / "a.safetensors")
    with pytest.raises(SBAError, match=message):
        load_adapter(tmp_path / "a.safetensors")


@pytest.mark.parametrize("length", [0, 5, 300, -1])
def test_a_cut_off_file_is_named(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    with pytest.raises(SBAError, match="is cut off"):
        load_adapter(saved)


def test_any_damage_to_the_header_gives_an_adapter_or_a_named_error(saved):
    data, rng, refused = saved.read_bytes(), random.Random(0), 0
    for _ in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(8 + int.from_bytes(data[:8], "little"))] = rng.choice(b'019a"[.\xff')
        saved.write_bytes(damaged)
        try:
            load_adapter(saved)
        except SBAError:
            refused += 1
    assert refused > 80


def test_a_failed_save_keeps_the_earlier_file(saved, unet, monkeypatch):
    before, other = load_adapter(saved), random_adapter(unet, seed=5)

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_adapter(other, saved)
    other.gate_bias.data[0, 0] = torch.inf
    with pytest.raises(SBAError, match="not written"):
        save_adapter(other, saved)
    assert same_weights(load_adapter(saved), before)
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(
    "path",
    [r"C:\Users\Secret Name\a.png", "D:/Secret/x", r"\\Secret\share", "/home/Secret", "~/Secret/a"],
)
def test_absolute_paths_leave_a_stored_workflow(path):
    assert "Secret" not in str(without_paths({"nodes": [{"values": [path, f"see {path} first"]}]}))


@pytest.mark.parametrize(
    "text",
    [
        "red / blue / green",
        "fate/grand order/x",
        r"saber \(fate\)",
        "https://a.b/c/d",
        "a/b",
        "top of /r/pics, a green triangle",
        "/imagine/ a cat",
        "smile, :d, d:/ face",
        r"rating:s\(x\)",
    ],
)
def test_other_text_stays_in_a_stored_workflow(text):
    assert without_paths([text, 1, None]) == [text, 1, None]


def test_this_machines_paths_leave_a_workflow_but_no_prompt_changes(tmp_path):
    text = f"top of /r/pics, see {tmp_path.as_posix()}/a.png"
    prompts = [{"type": "CLIPTextEncode", "widgets_values": [text]}]
    prompts += [{"class_type": "CLIPTextEncodeSDXL", "inputs": {"text_g": text}}]
    cleaned = without_paths([*prompts, {"type": "Note", "widgets_values": [text]}])
    assert cleaned[:2] == prompts
    assert cleaned[2]["widgets_values"] == ["top of /r/pics, see (path removed)"]
