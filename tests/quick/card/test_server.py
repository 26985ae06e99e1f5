"""ComfyUI with its default flags on a card, where weights move and VRAM is dynamic."""

import pytest
from support import saved
from walk import CHECKPOINT, ROUNDING, Fresh, Job, Walk, actions, card_server, distance

from harness.graph import Graph
from sba_core import load_adapter


@pytest.fixture(scope="module")
def card(tmp_path_factory, miniature_checkpoint, new_pipeline):
    base = tmp_path_factory.mktemp("on_card")
    with card_server(base, miniature_checkpoint, new_pipeline()) as server:
        assert "DynamicVRAM support detected and enabled" in server.log()
        assert "cudaMallocAsync" in server.log()
        yield server


@pytest.fixture(scope="module")
def fresh(card):
    return Fresh(card)


def test_a_second_picture_and_a_second_ksampler_leave_nothing_on_the_card(card, fresh):
    steps = ["sample", "sample", "second_ksampler", "unload", "sample"]
    fresh[Job()], fresh[Job("second_ksampler")]
    said = len(card.log())
    Walk(card, fresh).take(steps)
    assert card.log()[said:].count("model weight dtype") == 1  # it was the same MODEL throughout


@pytest.mark.parametrize("stock", [True, False], ids=["Load Checkpoint", "SBA Load SDXL"])
def test_every_node_works_after_unload_models(card, fresh, stock):
    steps = [
        "sample",
        "unload",
        "inspect",
        "cancel_training",
        "sample",
        "unload",
        "train",
        "export",
    ]
    Walk(card, fresh).take(steps, Job(stock=stock, lora=True))


def test_a_model_that_cannot_be_read_again_still_trains(card):
    """As from another pack's loader, which gives ComfyUI no way to reread it."""
    graph = Graph(CHECKPOINT, stock=True)
    model = graph.add("WithoutRereading", model=graph.model)[0]
    node = graph.train(graph.dataset("two"), "once", model=model, steps=1)
    assert load_adapter(saved(card, card.run(graph)[node.id])).lora_B[0].any()


def test_a_random_walk(card, fresh):
    Walk(card, fresh).take(actions(seed=0, length=16))


@pytest.mark.parametrize("change", [{"adapter": "locked"}, {"lora": True}, {"seed": 1}])
def test_the_walk_would_notice_a_wrong_picture(fresh, change):
    assert distance(*fresh[Job(**change)], *fresh[Job()]) > 2.5 * ROUNDING


def test_a_bypass_lora_is_trained_on_behind_either_loader(card):
    """Under dynamic VRAM, training works on a copy of the layers that the LoRA is bound to."""

    def first_loss(stock, strength):
        graph = Graph(CHECKPOINT, stock, **({} if stock else {"dtype": "fp16"}))
        lora = {"lora_name": "style.safetensors", "strength_model": strength}
        model = graph.add("LoraLoaderBypassModelOnly", model=graph.model, **lora)[0]
        node = graph.train(graph.dataset("two"), "bypass", model=model, steps=1)
        return card.run(graph)[node.id]["sba_run"][0]["validation"][0][1]

    expected, bare = first_loss(False, 4.0), first_loss(True, 0.0)
    assert abs(first_loss(True, 4.0) - expected) < abs(bare - expected) / 10
