"""The two nodes that go before and after any tagger, to caption a dataset's pictures."""

from typing import Any

from comfy_api.latest import io

from ..sba_core.data.dataset import Dataset
from ..sba_core.data.report import describe
from ..sba_core.data.sheet import contact_sheet
from ..sba_core.data.tagging import uncaptioned_pictures, with_captions
from ..sba_core.errors import SBAError
from . import inputs
from .host.progress import NodeProgress


class SBAUncaptionedPictures(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SBAUncaptionedPictures",
            display_name="SBA Uncaptioned Pictures",
            category=inputs.CATEGORY,
            description="Gives a tagger the pictures of a dataset that have no caption.",
            inputs=[inputs.Dataset.Input("dataset", tooltip="From SBA Dataset.")],
            outputs=[io.Image.Output(display_name="pictures", is_output_list=True)],
        )

    @classmethod
    def execute(cls, dataset: Dataset) -> Any:
        with NodeProgress() as progress:
            pictures = uncaptioned_pictures(dataset, progress)
        if not pictures:
            raise SBAError("Every picture has a caption. Connect SBA Dataset to SBA Train itself.")
        return io.NodeOutput([inputs.image(picture) for picture in pictures])


class SBAAddCaptions(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        tooltip = "A tagger's text for each picture of SBA Uncaptioned Pictures."
        return io.Schema(
            node_id="SBAAddCaptions",
            display_name="SBA Add Captions",
            category=inputs.CATEGORY,
            description="Gives a tagger's captions to the pictures that have none.",
            inputs=[
                inputs.Dataset.Input("dataset", tooltip="From the same SBA Dataset."),
                io.String.Input("captions", force_input=True, tooltip=tooltip),
            ],
            outputs=[inputs.Dataset.Output(display_name="dataset")],
            is_input_list=True,
            is_output_node=True,
        )

    @classmethod
    def execute(cls, dataset: list[Dataset], captions: list[Any]) -> Any:
        # Some taggers give a list for each batch of pictures.
        texts = [text for each in captions for text in (each if type(each) is list else [each])]
        if not all(isinstance(text, str) for text in texts):
            raise SBAError("captions takes text. Connect the tagger's text output.")
        captioned = with_captions(inputs.single({"dataset": dataset})["dataset"], texts)
        with NodeProgress() as progress:
            sheet = inputs.image(contact_sheet(captioned, progress))
        return io.NodeOutput(captioned, ui=inputs.shown(describe(captioned), sheet))
