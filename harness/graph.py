"""Workflows in the form that ComfyUI's HTTP API takes."""

from dataclasses import asdict, dataclass
from typing import Any
from uuid import uuid4

from sba_core.settings import DatasetSettings, ModelSettings, TrainSettings

MINIATURE = "demo/mini_sdxl"


@dataclass(frozen=True)
class Node:
    id: str

    def __getitem__(self, output: int) -> list[Any]:
        """A link from one of the node's outputs."""
        return [self.id, output]


class Graph:
    """Starts with a loader: SBA Load SDXL, or the stock one. Unnamed settings take defaults."""

    def __init__(self, model_name: str = MINIATURE, stock: bool = False, **settings: Any) -> None:
        self.nodes: dict[str, Any] = {}
        if stock:
            loader = self.add("CheckpointLoaderSimple", ckpt_name=model_name)
        else:
            values = asdict(ModelSettings(**settings))
            loader = self.add("SBALoadSDXL", model_name=model_name, **values)
        self.model, self.clip, self.vae = loader[0], loader[1], loader[2]

    def add(self, class_type: str, **inputs: Any) -> Node:
        node = Node(str(len(self.nodes) + 1))
        self.nodes[node.id] = {"class_type": class_type, "inputs": inputs}
        return node

    def run_again(self, node_id: str) -> None:
        """Make ComfyUI run this node even if it has its output, by an input that no node reads."""
        self.nodes[node_id]["inputs"]["run"] = uuid4().hex

    def dataset(self, folder: Any = "demo/dataset", **settings: Any) -> list[Any]:
        return self.add("SBADataset", folder=folder, **{**asdict(DatasetSettings()), **settings})[0]

    def train(self, dataset: list[Any] | None, name: str, **inputs: Any) -> Node:
        links = {"model": self.model, "clip": self.clip, "vae": self.vae}
        links |= {"dataset": dataset} if dataset else {}
        return self.add("SBATrain", **{**links, "name": name, **asdict(TrainSettings()), **inputs})

    def load_adapter(self, name: str, strength: float = 1.0, model: Any = None) -> Node:
        model = model or self.model
        return self.add("SBALoader", model=model, adapter_name=name, strength=strength)

    def load_and_route(self, name: str, strength: float = 1.0, model: Any = None) -> Node:
        """As `load_adapter`, with the CLIP of all later prompts sent through the loader."""
        node = self.load_adapter(name, strength, model)
        self.nodes[node.id]["inputs"]["clip"], self.clip = self.clip, node[3]
        return node

    def text(self, prompt: str) -> list[Any]:
        return self.add("CLIPTextEncode", clip=self.clip, text=prompt)[0]

    def empty(self, size: int, count: int = 1) -> list[Any]:
        return self.add("EmptyLatentImage", width=size, height=size, batch_size=count)[0]

    def sample(self, model: list[Any], prompt: str, size: int = 128, **settings: Any) -> list[Any]:
        """A link to the sampled latent. `settings` are any of KSampler's inputs."""
        inputs = {"seed": 0, "steps": 20, "cfg": 3.0, "denoise": 1.0}
        links = {"positive": self.text(prompt), "negative": self.text("")}
        links |= {"latent_image": self.empty(size)}
        chosen = {"sampler_name": "euler", "scheduler": "normal", **inputs, **links, **settings}
        return self.add("KSampler", model=model, **chosen)[0]

    def picture(self, latent: list[Any]) -> Node:
        images = self.add("VAEDecode", samples=latent, vae=self.vae)[0]
        return self.add("PreviewImage", images=images)
