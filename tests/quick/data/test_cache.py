"""The disk cache: what is redone, what is kept, and what reaches the loss through it."""

import errno
import gc
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
from PIL import Image, ImageOps
from support import (
    CPU,
    Cancelled,
    contents,
    fit,
    is_step,
    load_in_comfyui,
    picture,
    read,
    samples_of,
    texture,
)
from torch.testing import assert_close

from harness.inprocess import import_comfyui, import_from_pack
from sba_core import SBAError
from sba_core.data import checking, images, listing
from sba_core.data.cache import DiskCache
from sba_core.data.dataset import Example
from sba_core.data.folder import read_dataset
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.model.loss import noised, sample_losses
from sba_core.settings import DatasetSettings
from sba_core.training.encode import encoded

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for seed, name in enumerate(["a.1.bmp", "a.2.bmp", "b.jpg", "b.webp"]):
        texture((64, 64), seed).save(folder / name)
        (folder / f"{name}.txt").write_text(f"picture {seed}, red, round")
    return folder


@pytest.fixture
def backbone(pipeline):
    return DiffusersBackbone(pipeline, CPU)


def redone(backbone, folder, draws=1, **settings):
    """How many pictures and how many captions reach the encoders."""
    calls = Counter()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("encode_image", "encode_text"):
            real = getattr(backbone, name)
            patch.setattr(backbone, name, lambda x, n=name, f=real: calls.update([n]) or f(x))
        with encoded(backbone, read(folder, **settings), draws):
            return calls["encode_image"], calls["encode_text"]


def test_an_edit_redoes_only_what_it_touched(new_backbone, folder):
    assert redone(new_backbone(), folder) == (4, 5)  # with the empty prompt
    backbone = new_backbone()  # the same weights, loaded again
    assert redone(backbone, folder) == (0, 0)
    assert len({s.latent.sum().item() for s in samples_of(backbone, read(folder))}) == 4
    (folder / "b.jpg.txt").write_text("edited")
    assert redone(backbone, folder) == (0, 1)
    texture((64, 64), 9).save(folder / "b.jpg")
    assert redone(backbone, folder) == (1, 0)
    picture(folder / "a.1-masklabel.png", colour="white")
    assert redone(backbone, folder) == (0, 0)
    assert redone(backbone, folder, trigger="zwx") == (0, 4)
    assert redone(backbone, folder, flip=True) == (4, 0)
    texture((128, 128), 10).save(folder / "large.png")
    shutil.copy(folder / "large.png", folder / "large copy.png")
    assert redone(backbone, folder) == (1, 1)
    assert redone(backbone, folder, resolution=64) == (1, 0)
    assert redone(backbone, folder.rename(folder.with_name("moved")), trigger="data") == (0, 4)


def test_pixels_replaced_under_the_same_size_and_time_are_noticed(backbone, folder, monkeypatch):
    monkeypatch.setattr(listing, "CLOCK_TICK", 0)  # as if the files were old
    redone(backbone, folder)
    before = (path := folder / "a.1.bmp").stat()
    texture((64, 64), 9).save(new := folder / "new.bmp")
    os.utime(new.replace(path), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert redone(backbone, folder) == (1, 0)


def test_a_warm_cache_decodes_no_picture_and_opens_none_that_is_old(backbone, folder, monkeypatch):
    expected = samples_of(backbone, read(folder))
    monkeypatch.setattr(images, "decode", None)
    monkeypatch.setattr(listing, "CLOCK_TICK", 0)
    read(folder)  # too new to trust their stamps before, so hashed once more
    monkeypatch.setattr(checking, "content_digest", None)
    for a, b in zip(samples_of(backbone, read(folder)), expected, strict=True):
        assert torch.equal(a.latent, b.latent) and torch.equal(a.text.context, b.text.context)


def test_another_vae_or_clip_in_diffusers(pipeline, folder):
    redone(DiffusersBackbone(pipeline, CPU), folder)
    pipeline.vae.quant_conv.bias.data[0] += 1e-3
    assert redone(DiffusersBackbone(pipeline, CPU), folder) == (4, 0)
    pipeline.vae.register_to_config(scaling_factor=0.5)
    assert redone(DiffusersBackbone(pipeline, CPU), folder) == (4, 0)
    pipeline.text_encoder.get_input_embeddings().weight.data[40_000, 0] += 1
    assert redone(DiffusersBackbone(pipeline, CPU), folder) == (0, 5)


@torch.inference_mode()
def test_another_vae_clip_clip_skip_or_clip_lora_in_comfyui(folder):
    comfy, build = import_comfyui(), import_from_pack("nodes.host.backbone").ComfyBackbone
    model, clip, vae = load_in_comfyui()
    assert redone(build(model, clip, vae), folder) == (4, 5)
    (skipping := clip.clone()).clip_layer(-1)
    assert redone(build(model, skipping, vae), folder) == (0, 5)

    layer = "lora_te2_text_model_encoder_layers_0_self_attn_v_proj"
    lora = {
        f"{layer}.lora_{n}.weight": torch.randn(s) for n, s in [("up", (32, 2)), ("down", (2, 32))]
    }
    for strength, expected in [(1.0, 5), (0.5, 5), (1.0, 0)]:
        _, patched = comfy.sd.load_lora_for_models(None, clip, lora, 0, strength)
        assert patched.patcher.patches
        assert redone(build(model, patched, vae), folder) == (0, expected)
    assert redone(build(model, clip, vae), folder) == (0, 0)  # its module now holds the LoRA
    _, bypassed = comfy.sd.load_bypass_lora_for_models(None, clip, lora, 0, 1.0)
    assert redone(build(model, bypassed, vae), folder) == (0, 5)

    _, clip, vae = load_in_comfyui()
    clip.cond_stage_model.clip_l.transformer.text_projection.weight.normal_()  # SDXL has none
    vae.first_stage_model.quant_conv.bias.add_(1e-3)
    assert redone(build(model, clip, vae), folder) == (4, 0)
    clip.cond_stage_model.clip_g.transformer.text_projection.weight.mul_(2)
    assert redone(build(model, clip, vae), folder) == (0, 5)


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: d[:-1], lambda d: d[:-9] + bytes([d[-9] ^ 1]) + d[-8:], None],
)
def test_damaged_entries_are_redone(backbone, folder, cache, damage):
    expected = samples_of(backbone, read(folder))
    entries = {path: path.read_bytes() for path in cache.iterdir()}
    others = list(entries.values())
    for index, (path, data) in enumerate(entries.items()):
        path.write_bytes(damage(data) if damage else others[index - 1])  # whole, but another's
    assert redone(backbone, folder) == (4, 5)
    assert torch.equal(samples_of(backbone, read(folder))[0].latent, expected[0].latent)


def test_nothing_that_is_not_finite_is_cached(backbone, pipeline, folder, cache):
    dataset, before = read(folder), set(cache.iterdir())
    pipeline.vae.quant_conv.bias.data[0] = torch.inf
    with pytest.raises(SBAError, match=r"VAE gave NaN for a\.1\.bmp"):
        samples_of(backbone, dataset)
    assert set(cache.iterdir()) == before


def test_a_full_disk_is_named_and_leaves_no_half_entry(backbone, folder, cache, monkeypatch):
    dataset, before = read(folder), set(cache.iterdir())

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(SBAError, match=r"No space left.*SBA_CACHE_DIR"):
        samples_of(backbone, dataset)
    assert set(cache.iterdir()) == before


def test_the_cache_is_never_inside_the_dataset(folder, monkeypatch):
    monkeypatch.setenv("SBA_CACHE_DIR", str(folder / "cache"))
    before = contents(folder)
    with pytest.raises(SBAError, match="inside the dataset"):
        read(folder)
    assert contents(folder) == before


def fill(keys):
    with (cache := DiskCache()).in_use():
        for key in keys:
            cache.put(key, bytes(1000))
    return cache


def test_the_least_recently_used_entries_go_and_no_other_file(cache, monkeypatch):
    monkeypatch.setenv("SBA_CACHE_GB", "3.5e-6")
    (cache / "precious.bin").write_bytes(bytes(9000))
    small = fill("abc")
    for age, path in enumerate(sorted(cache.iterdir())):
        os.utime(path, (age, age))
    small.get("a")
    fill("d")
    assert [key for key in "abcd" if small.get(key)] == ["a", "c", "d"]
    assert (cache / "precious.bin").exists()


def test_a_live_run_keeps_its_entries_and_a_killed_one_does_not(monkeypatch):
    monkeypatch.setenv("SBA_CACHE_GB", "0")
    code = (
        "from sba_core.data.cache import DiskCache\n"
        "with (store := DiskCache()).in_use():\n"
        "    store.put('theirs', b'x'); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as other:
        other.stdout.readline()
        assert fill("a").get("theirs") == b"x"
        other.kill()
        other.wait()
    assert not list(fill("b").folder.iterdir())


def test_a_dataset_larger_than_the_cache_still_trains(backbone, folder, cache, monkeypatch):
    monkeypatch.setenv("SBA_CACHE_GB", "0")
    assert len(fit(backbone, read(folder), folder.parent).losses) == 4
    assert not list(cache.iterdir())


def test_memory_holds_no_latents_or_texts(backbone, folder):
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    for index in range(40):
        picture(folder / f"{index}.png", (64, 64), (index, 0, 0), f"caption {index}")
    before = tensors()
    with encoded(backbone, read(folder)) as data:
        assert len(data.items) == 44
        assert tensors() - before < 10


def test_decoding_overlaps_encoding_a_few_ahead_and_a_cancel_keeps_the_work(
    backbone, folder, monkeypatch
):
    for index in range(60):
        picture(folder / f"c{index}.png", (64, 64), (index, 0, 0), "same")
    decoded, encoding, crop = [], threading.Event(), Example.crop

    def second_waits_for_the_vae(example):
        assert example.name != "a.2.bmp" or encoding.wait(30)
        decoded.append(example.name)
        return crop(example)

    def cancel_at_10(progress):
        if progress.done == 10:
            raise Cancelled

    monkeypatch.setattr(Example, "crop", second_waits_for_the_vae)
    backbone._vae.encoder.register_forward_pre_hook(lambda *_: encoding.set())
    threads = threading.active_count()
    with pytest.raises(Cancelled), encoded(backbone, read(folder), 1, cancel_at_10):
        pass
    assert 10 <= len(decoded) < 30
    assert threading.active_count() <= threads
    assert redone(backbone, folder)[0] == 54


def test_a_cancelled_check_keeps_its_work(folder):
    def cancel_at_3(progress):
        if progress.done == 3:
            raise Cancelled

    with pytest.raises(Cancelled):
        read_dataset(folder, DatasetSettings(), cancel_at_3)
    decoded, examine = [], checking._examine
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checking, "_examine", lambda *a: decoded.append(1) or examine(*a))
        assert len(read(folder).examples) == 4
    assert len(decoded) == 1


def test_a_run_leaves_the_folder_alone_and_outlives_it(new_pipeline, folder, tmp_path):
    before = contents(folder)
    whole = fit(DiffusersBackbone(new_pipeline(), CPU), read(folder, flip=True), tmp_path)
    assert contents(folder) == before

    def delete(progress):
        if is_step(progress):
            shutil.rmtree(folder, ignore_errors=True)

    bereft = fit(
        DiffusersBackbone(new_pipeline(), CPU), read(folder, flip=True), tmp_path / "again", delete
    )
    assert bereft.losses == whole.losses and not folder.exists()


def test_a_picture_lost_before_it_is_encoded_is_named(backbone, folder, tmp_path):
    dataset = read(folder)
    (folder / "b.jpg").unlink()
    texture((64, 64), 9).save(folder / "b.webp")
    said = " ".join(fit(backbone, dataset, tmp_path).notes)
    assert "Left out b.jpg: unreadable" in said
    assert "Left out b.webp: changed after it was checked" in said


def test_a_cache_deleted_during_a_run_stops_it_and_keeps_the_adapter(backbone, folder, cache):
    def delete(progress):
        if is_step(progress):
            for entry in cache.glob("*-entry"):
                entry.unlink()

    with pytest.raises(SBAError, match="deleted or damaged during the run"):
        fit(backbone, read(folder), folder.parent, delete)
    assert (folder.parent / "a_stopped_at_1.safetensors").exists()


def test_varied_tags_train_from_the_cache_with_the_encoders_gone(new_pipeline, tmp_path):
    tags = ", ".join(f"tag {index}" for index in range(24))  # two chunks, or one when thinned
    picture(tmp_path / "data" / "a.png", (64, 64), caption=tags)
    varied = {"trigger": "zwx", "shuffle_tags": True, "tag_dropout": 0.25}
    judge = DiffusersBackbone(new_pipeline(), CPU)
    assert redone(judge, tmp_path / "data", 3, **varied) == (1, 4)  # no more than a run can draw
    assert redone(judge, tmp_path / "data", 1000, **varied) == (0, 13)

    pipeline, seen = new_pipeline(), []
    backbone = DiffusersBackbone(pipeline, CPU)

    def record(_, args):
        assert not backbone._encoders
        if torch.is_grad_enabled():
            seen.append((len(args[2][0]), args[2].sum().item()))

    pipeline.unet.register_forward_pre_hook(record)
    fit(backbone, read(tmp_path / "data", **varied), tmp_path, steps=16, caption_dropout=0)
    assert len(set(seen)) == 16
    assert {tokens for tokens, _ in seen} == {77, 154}


def test_20_and_160_tokens_share_a_step_and_the_last_tag_counts(new_backbone, tmp_path):
    def first_loss(last, batch_size):
        picture(tmp_path / "data" / "a.png", (64, 64), caption="a red circle, " * 5)
        picture(tmp_path / "data" / "b.png", (64, 64), caption="a red circle, " * 40 + last)
        backbone, lengths = new_backbone(), []
        predict = backbone.predict

        def recording(*args):
            lengths.extend([args[2].shape[1]] * torch.is_grad_enabled())
            return predict(*args)

        backbone.predict = recording
        outcome = fit(
            backbone,
            read(tmp_path / "data"),
            Path(mkdtemp(dir=tmp_path)),
            steps=1,
            batch_size=batch_size,
            caption_dropout=0,
        )
        assert sorted(lengths[-2:]) == [77, 231]
        return outcome.losses[0]

    assert first_loss("blue", 2) == first_loss("blue", 2) != first_loss("green", 2)


def half_mask(size=(64, 64)):
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] // 2 + 4, size[1]))
    return mask


def test_a_mask_weighs_the_loss_and_flips_with_its_picture(backbone, tmp_path):
    texture((64, 64)).save(tmp_path / "a.png")
    half_mask().save(tmp_path / "a-masklabel.png")
    ImageOps.mirror(texture((64, 64))).save(tmp_path / "b.png")
    with encoded(backbone, read(tmp_path, flip=True)) as data:
        plain, mirrored = (data.items[0].read(mirrored=side) for side in (False, True))
        assert torch.equal(mirrored.latent, data.items[1].read().latent)
    columns = torch.tensor([1, 1, 1, 1, 0.5, 0, 0, 0])
    assert_close(plain.weight, columns.expand(8, 8), atol=0.01, rtol=0)
    assert torch.equal(mirrored.weight, plain.weight.flip(1))

    batch = noised(backbone, [plain], torch.tensor([500]), torch.Generator())
    error = (backbone.predict(*batch[:5]) - batch.target).square()
    assert_close(sample_losses(backbone, batch)[0], (error * plain.weight).mean())
    batch.target[..., 5:] = 1e6
    assert_close(sample_losses(backbone, batch)[0], (error * plain.weight).mean())


def test_masks_and_regularisation_reach_a_runs_losses(new_pipeline, tmp_path):
    picture(tmp_path / "own" / "a.png", (64, 64))
    picture(tmp_path / "class" / "b.png", (64, 64), "blue")

    def losses(**settings):
        dataset = read(tmp_path / "own", tmp_path / "class")
        backbone = DiffusersBackbone(new_pipeline(), CPU)
        return torch.tensor(
            fit(backbone, dataset, Path(mkdtemp(dir=tmp_path)), lr=0, lr_gate=0, **settings).losses
        )

    whole = losses()
    assert_close(losses(regularisation_weight=0.25) / whole, torch.tensor([1, 0.25, 1, 0.25]))
    picture(tmp_path / "own" / "a-masklabel.png", colour=(51, 51, 51))
    assert_close(losses() / whole, torch.tensor([0.2, 1, 0.2, 1]))
