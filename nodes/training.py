"""Loading a model to train, and training on it."""

from dataclasses import replace
from typing import Any

from comfy.samplers import KSampler
from comfy_api.latest import io

from ..sba_core.errors import SBAError
from ..sba_core.settings import TRAINING_SETTINGS, ModelSettings, TrainSettings, WatchSettings
from ..sba_core.training.train import train
from . import inputs
from .applying import apply
from .host import folders
from .host.backbone import ComfyBackbone
from .host.latents import samples_of
from .host.loading import load_sdxl
from .host.sampling import without_adapter
from .host.signals import cancelling_before_exit
from .host.workflow import workflow_metadata
from .page.live import LiveRun


class SBALoadSDXL(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        tooltip = "A file in models/checkpoints, a folder in models/diffusers, or the miniature."
        return io.Schema(
            node_id="SBALoadSDXL",
            display_name="SBA Load SDXL",
            category=inputs.CATEGORY,
            description="Loads an SDXL model so that it can be trained without a second copy.",
            inputs=[
                io.Combo.Input("model_name", list(folders.models()), tooltip=tooltip),
                *inputs.widgets(ModelSettings),
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, model_name: str, **settings: Any) -> Any:
        return io.NodeOutput(*load_sdxl(folders.model_path(model_name), ModelSettings(**settings)))


def _train_widgets() -> list[Any]:
    """Build SBA Train's widgets. A workflow saves their values by position, so new ones go last."""
    added: dict[str, dict[str, Any]] = {  # with what the node changes in each
        "epochs": {},
        "rank": {"help": f"{TRAINING_SETTINGS['rank'].help} A connected adapter keeps its own."},
        "preview_negative": {},
        "preview_sampler": {"choices": tuple(KSampler.SAMPLERS)},
        "preview_scheduler": {"choices": tuple(KSampler.SCHEDULERS)},
    }
    first = [s for s in TrainSettings.describe() + WatchSettings.describe() if s.name not in added]
    last = [replace(TRAINING_SETTINGS[name], **changes) for name, changes in added.items()]
    return [*map(inputs.widget, first), *(inputs.widget(s, optional=True) for s in last)]


class SBATrain(inputs.SavingNode):
    @classmethod
    def define_schema(cls) -> Any:
        start = "From SBA Inject, or a finished adapter to train further. Default: a new one."
        held_out = "Pictures that are not trained on. Their loss shows which step is the best."
        latents = "Instead of a dataset: from Make Training Dataset or Resolution Bucket."
        captions = "The latents' captions: one for each, or one for all."
        return io.Schema(
            node_id="SBATrain",
            display_name="SBA Train",
            category=inputs.CATEGORY,
            description="Trains an adapter and saves it to output/sba. A stopped run continues.",
            inputs=[
                inputs.model(),
                inputs.clip(),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                inputs.Dataset.Input("dataset", optional=True, tooltip="From SBA Dataset."),
                inputs.file_name(),
                *_train_widgets(),
                inputs.Adapter.Input("adapter", optional=True, tooltip=start),
                inputs.Dataset.Input("validation", optional=True, tooltip=held_out),
                io.Latent.Input("latents", optional=True, tooltip=latents),
                io.Conditioning.Input("conditioning", optional=True, tooltip=captions),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="With the new adapter applied."),
                inputs.Adapter.Output(display_name="adapter"),
                io.Image.Output(display_name="previews", tooltip="A sheet of step by prompt."),
                io.Image.Output(display_name="loss_curve"),
                inputs.clip_output(),
            ],
            hidden=[*inputs.WORKFLOW, io.Hidden.unique_id],
            is_output_node=True,
            is_input_list=True,
        )

    @classmethod
    def execute(cls, latents: Any = (), conditioning: Any = (), **lists: list[Any]) -> Any:
        given = inputs.single(lists)
        model, adapter, dataset = given["model"], given.get("adapter"), given.get("dataset")
        if (dataset and (latents or conditioning)) or not (dataset or (latents and conditioning)):
            raise SBAError("Connect either a dataset, or both latents and conditioning.")
        if adapter:  # with both of SBA Loader's outputs connected, it would count twice
            model = without_adapter(model, adapter)
        output = folders.new_path(given["name"])
        with cancelling_before_exit(), (live := LiveRun(cls.hidden)):
            result = train(
                ComfyBackbone(model, given["clip"], given["vae"]),
                dataset or samples_of(model, latents, conditioning),
                output,
                adapter=adapter,
                validation=given.get("validation"),
                listener=live,
                name=output.stem.rpartition("_")[0],
                workflow=workflow_metadata(cls.hidden),
                **{name: value for name, value in given.items() if name in TRAINING_SETTINGS},
            )
        images = inputs.image(result.previews), inputs.image(result.curve)
        text = "\n".join([result.summary, *result.notes])
        shown = cls.saved(given["name"], result.path, text, *images)
        shown["sba_run"] = [live.finish(text, result.losses, result.validation)]
        model, clip = apply(model, given["clip"], result.adapter)
        return io.NodeOutput(model, result.adapter, *images, clip, ui=shown)
