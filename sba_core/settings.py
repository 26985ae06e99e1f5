"""Every setting's name, default, range and help, for the nodes and the command alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any, TypeVar

from .errors import SBAError
from .prompt_lines import parse_line, prompt_lines

T = TypeVar("T")

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}  # torch's name for each
MAX_SEED = 2**53 - 1  # the largest whole number that a browser holds exactly
MAX_STEPS, MAX_PROMPTS, MAX_BATCH = 1_000_000, 16, 1024
MAX_TRIGGER = 1000  # characters
_TIMESTEP: dict[str, Any] = {"between": (0, 999), "advanced": True}
_EVERY: dict[str, Any] = {"between": (0, MAX_STEPS), "advanced": True}
_FACTOR: dict[str, Any] = {"between": (-10.0, 10.0), "step": 0.01, "advanced": True}
_SHARE: dict[str, Any] = {"between": (0.0, 1.0), "step": 0.01, "advanced": True}
_PROMPT: dict[str, Any] = {"longest": 20_000, "multiline": True}
_PREVIEW_SIDE: dict[str, Any] = {"between": (0, 4096), "step": 64, "advanced": True}
_PREVIEW_STEPS: dict[str, Any] = {"between": (1, 200), "advanced": True}
_PREVIEW_CFG: dict[str, Any] = {"between": (1.0, 30.0), "step": 0.1, "advanced": True}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
REGULARISATION_HELP = (
    "Other pictures of the same kind of thing. They train without the trigger, in turn with the "
    "dataset's, so that the model keeps its idea of the kind."
)


@dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    help: str
    between: tuple[float, float] | None = None
    step: float | None = None
    choices: tuple[str, ...] = ()
    longest: int | None = None  # characters
    multiline: bool = False
    advanced: bool = False
    memory_only: bool = (
        False  # only suits a run to the machine, and so may change when it is resumed
    )

    @property
    def shown_default(self) -> str:
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return str(self.default)

    def converted(self, value: Any) -> Any:
        """Check a value, and return it in this setting's type. Lines may come as a list."""
        kind = type(self.default)
        if self.multiline and isinstance(value, list) and all(type(line) is str for line in value):
            value = "\n".join(value)
        if type(value) is int and (self.choices or kind is float) and abs(value) < 2**63:
            value = kind(value)
        if kind is float and isinstance(value, float):  # numpy's too
            value = float(value)
        if type(value) is not kind:
            raise SBAError(f"{self.name} must be {_KINDS[kind]}, not {value!r:.50}.")
        self.check(value)
        return value

    def check(self, value: Any) -> None:
        name = self.name
        if self.choices and value not in self.choices:
            raise SBAError(f"{name} must be one of {', '.join(self.choices)}, not {value!r:.50}.")
        if self.between and not self.between[0] <= value <= self.between[1]:
            low, high = self.between
            raise SBAError(f"{name} must be between {low} and {high}, not {value!s:.50}.")
        if self.longest and len(value) > self.longest:
            raise SBAError(f"{name} must be at most {self.longest} characters long.")


def _setting(default: T, help: str, **rules: Any) -> T:
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Settings:
    """A group of settings that checks itself: a linked node input skips ComfyUI's checks."""

    @classmethod
    def describe(cls) -> list[Setting]:
        return [Setting(f.name, f.default, **f.metadata) for f in fields(cls)]

    @classmethod
    def picked_from(cls: type[T], values: Mapping[str, Any]) -> T:
        """Build the group from a dictionary that may hold other things too."""
        return cls(**{name: value for name, value in values.items() if name in cls.__annotations__})

    def __post_init__(self) -> None:
        for setting in self.describe():
            setting.check(getattr(self, setting.name))


@dataclass(frozen=True)
class ModelSettings(Settings):
    dtype: str = _setting(
        "auto",
        "The UNet's number format. auto is bf16 where the card has it, else fp16; fp32 on a CPU. "
        "bf16 cannot overflow. It works on a card without it too, but slowly.",
        choices=("auto", *DTYPES),
        advanced=True,
    )


@dataclass(frozen=True)
class AdapterSettings(Settings):
    rank: int = _setting(16, "The adapter's capacity. At 16, the file is 122 MB.", between=(1, 512))
    num_bases: int = _setting(
        4, "How many matrices the timestep and the prompt choose between.", between=(1, 64)
    )
    inject_into_ffn: bool = _setting(False, "Also adapt the feed-forward layers.")
    inject_into_resnet: bool = _setting(False, "Also adapt the ResNet blocks' time projections.")


@dataclass(frozen=True)
class DatasetSettings(Settings):
    trigger: str = _setting(
        "",
        "A word to use in prompts later. It is put at the start of each caption that lacks it. "
        "Commas separate several, and a caption that has one gets no other.",
        longest=MAX_TRIGGER,
    )
    resolution: int = _setting(
        1024,
        "Larger pictures shrink to the area of a square this wide. Smaller ones keep their size.",
        between=(64, 4096),
        step=64,
    )
    flip: bool = _setting(
        False,
        "Also train on mirror images. Leave it off for faces, text and anything one-sided.",
        advanced=True,
    )
    masks: str = _setting(
        "sidecar",
        "Learn only where a mask is white. sidecar takes a-masklabel.png for a.jpg; alpha also "
        "takes the transparency of a picture that has no such file.",
        choices=("sidecar", "alpha", "off"),
        advanced=True,
    )
    shuffle_tags: bool = _setting(
        False, "Vary the order of the tags between a caption's commas.", advanced=True
    )
    tag_dropout: float = _setting(
        0.0, "How often a tag is left out.", between=(0.0, 1.0), step=0.01, advanced=True
    )
    keep_tags: int = _setting(
        1,
        "How many of a caption's first tags are never moved or left out. The trigger always stays.",
        between=(0, 1000),
        advanced=True,
    )
    caption_variants: int = _setting(
        16,
        "The most wordings that shuffling and tag dropout prepare for one picture. Each is encoded "
        "before training, and takes 0.3 MB of the cache for every 75 tokens.",
        between=(1, 256),
        advanced=True,
    )
    captions: str = _setting(
        "files",
        "Where captions come from: text files and tables, or each picture's own file name.",
        choices=("files", "file_names"),
        advanced=True,
    )


@dataclass(frozen=True)
class TrainSettings(Settings):
    steps: int = _setting(
        0,
        "How many times the adapter is updated. 0 chooses from the number of pictures.",
        between=(0, MAX_STEPS),
    )
    lr: float = _setting(
        5e-4,
        "The learning rate. Lower it if pictures burn; raise it if nothing is learned.",
        between=(0.0, 1.0),
        step=1e-6,
    )
    batch_size: int = _setting(
        1, "Pictures that a card trains at once. More needs more memory.", between=(1, MAX_BATCH)
    )
    seed: int = _setting(
        0, "Decides the new adapter, the pictures' order and the noise.", between=(0, MAX_SEED)
    )
    lr_gate: float = _setting(
        5e-4,
        "The learning rate of the gates, which read the timestep and the prompt.",
        between=(0.0, 1.0),
        step=1e-6,
        advanced=True,
    )
    optimizer: str = _setting(
        "adalite",
        "adalite is Adalite set up for adapters. adalite_published is the article's own, which "
        "starts slowly on a new adapter.",
        choices=("adalite", "adalite_published", "adamw"),
        advanced=True,
    )
    accumulation: int = _setting(
        1,
        "Batches per update: the effect of a larger batch without its memory.",
        between=(1, 256),
        advanced=True,
    )
    warmup: float = _setting(
        0.05,
        "The share of the steps over which the rates rise from zero.",
        between=(0.0, 1.0),
        step=0.01,
        advanced=True,
    )
    caption_dropout: float = _setting(
        0.1,
        "How often a picture trains with no caption, so that the gates know an empty prompt.",
        between=(0.0, 1.0),
        step=0.01,
        advanced=True,
    )
    checkpointing: str = _setting(
        "auto",
        "Recompute activations instead of keeping them. auto recomputes only as much as the free "
        "memory demands, on everything and off nothing.",
        choices=("auto", "on", "off"),
        advanced=True,
        memory_only=True,
    )
    precision: str = _setting(
        "auto",
        "Bits for each weight of the frozen model while it trains. 8 saves 2.2 GB, and auto takes "
        "it only where 16 cannot fit. Your model is not changed.",
        choices=("auto", "16", "8"),
        advanced=True,
        memory_only=True,
    )
    memory_limit: float = _setting(
        0.0,
        "The most gigabytes that training may take on the card. 0 is all that are free.",
        between=(0.0, 1000.0),
        step=0.1,
        advanced=True,
        memory_only=True,
    )
    compile: str = _setting(
        "auto",
        "Fuse small operations, and multiply 8-bit weights as integers. Needs Triton, or on a CPU "
        "a C++ compiler. Untested on a GPU, so auto compiles only for 8 bits on a CPU.",
        choices=("auto", "on", "off"),
        advanced=True,
        memory_only=True,
    )
    cuda_graphs: bool = _setting(
        False,
        "Record each size of batch once and replay it, which spares a fast NVIDIA card the wait "
        "for Python. Untested on a GPU.",
        advanced=True,
        memory_only=True,
    )
    regularisation_weight: float = _setting(
        1.0,
        "How much a regularisation picture counts, against 1 for each of the dataset's own.",
        between=(0.0, 10.0),
        step=0.01,
        advanced=True,
    )
    lr_schedule: str = _setting(
        "linear",
        "How the rates fall to zero after the warm-up. constant leaves them as they are.",
        choices=("linear", "cosine", "constant"),
        advanced=True,
    )
    min_snr: float = _setting(
        0.0,
        "Min-SNR's gamma, which makes the least noisy timesteps count less. 5 is usual; 0 is off.",
        between=(0.0, 100.0),
        step=0.5,
        advanced=True,
    )
    noise_offset: float = _setting(
        0.0,
        "Shifts each picture's noise as a whole, to teach very dark and very bright pictures. "
        "0.05 is usual. A model with zero terminal SNR needs none.",
        between=(0.0, 1.0),
        step=0.001,
        advanced=True,
    )
    min_timestep: int = _setting(
        0, "The least noisy timestep to train. Raise it to spare fine detail.", **_TIMESTEP
    )
    max_timestep: int = _setting(
        999, "The noisiest timestep to train. Lower it to spare composition.", **_TIMESTEP
    )
    ema: float = _setting(
        0.0,
        "Save a moving average of the weights, with this decay. 0.99 spans 100 steps; 0 is off.",
        between=(0.0, 0.9999),
        step=0.0001,
        advanced=True,
    )
    hold_out: bool = _setting(
        True,
        "From 40 pictures up, validate on a few that are then not trained: 1 in 20, and 8 at most.",
        advanced=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_timestep > self.max_timestep:
            raise SBAError("min_timestep must not be above max_timestep.")


@dataclass(frozen=True)
class EpochSettings(Settings):
    """Another way to give `steps`. A run remembers only the steps that it comes to."""

    epochs: int = _setting(
        0,
        "In place of steps: how many times each picture is trained, times its repeats. 0 is off.",
        between=(0, MAX_STEPS),
    )


@dataclass(frozen=True)
class PreviewPrompt(Settings):
    """A line of `preview_prompts`. What its options leave out comes from `WatchSettings`."""

    line: str = _setting("", "As it was written.")
    text: str = _setting("", "The line without its options.")
    negative: str = _setting("", "--n")
    width: int = _setting(0, "--w", **_PREVIEW_SIDE)
    height: int = _setting(0, "--h", **_PREVIEW_SIDE)
    seed: int = _setting(0, "--d", between=(0, MAX_SEED))
    cfg: float = _setting(7.0, "--l", **_PREVIEW_CFG)
    steps: int = _setting(20, "--s", **_PREVIEW_STEPS)
    sampler: str = _setting("euler", "--ss")

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.width < 64 or 0 < self.height < 64:
            raise SBAError("width and height must be 64 at least.")


@dataclass(frozen=True)
class WatchSettings(Settings):
    """None of these changes the trained weights."""

    preview_prompts: str = _setting(
        "",
        "Prompts to make pictures from while training, one on each line. Include the trigger. "
        "A line may end in kohya's options: --n negative, --w width, --h height, --d seed, "
        "--l guidance, --s steps, --ss sampler. One that starts with # is a comment.",
        longest=20_000,
        multiline=True,
    )
    preview_every: int = _setting(
        0,
        "Steps between previews, each of which keeps an adapter file. 0 is a quarter of the run.",
        **_EVERY,
    )
    preview_size: int = _setting(
        0,
        "The side of a square preview. 0 takes the dataset's commonest size.",
        **_PREVIEW_SIDE,
    )
    preview_steps: int = _setting(20, "A preview's sampler steps.", **_PREVIEW_STEPS)
    preview_cfg: float = _setting(7.0, "A preview's guidance.", **_PREVIEW_CFG)
    preview_seed: int = _setting(
        0, "The seed of every preview.", between=(0, MAX_SEED), advanced=True
    )
    validate_every: int = _setting(
        0, "Steps between validations. 0 validates as often as 2% of the time allows.", **_EVERY
    )
    save_every: int = _setting(
        0,
        "Steps between the saves that a killed run continues from. 0 is every minute, or more "
        "seldom where that would take over 0.5% of the time.",
        **_EVERY,
    )
    keep_every: int = _setting(
        0,
        "Steps between adapter files that are kept along the way, besides those of previews.",
        **_EVERY,
    )
    lock_to_trigger: bool = _setting(
        True,
        "If there is a trigger, the adapter acts only on prompts that hold it, and leaves every "
        "other picture exactly as it was.",
        advanced=True,
    )
    preview_negative: str = _setting(
        "", "The negative prompt of previews that have no --n.", longest=20_000, advanced=True
    )
    preview_sampler: str = _setting(
        "euler",
        "A preview's sampler. The node has all of KSampler's, and the command only euler.",
        longest=100,
        advanced=True,
    )
    preview_scheduler: str = _setting(
        "simple",
        "A preview's scheduler. The node has all of KSampler's, and the command only simple.",
        longest=100,
        advanced=True,
    )

    @property
    def plain_prompt(self) -> PreviewPrompt:
        """An empty line, with the settings that a line without options gets."""
        return PreviewPrompt(
            negative=self.preview_negative,
            width=self.preview_size,
            height=self.preview_size,
            seed=self.preview_seed,
            cfg=self.preview_cfg,
            steps=self.preview_steps,
            sampler=self.preview_sampler,
        )

    @cached_property
    def prompts(self) -> list[PreviewPrompt]:
        prompts = []
        for line in prompt_lines(self.preview_prompts):
            try:
                prompts.append(replace(self.plain_prompt, line=line, **parse_line(line)))
            except SBAError as error:
                raise SBAError(f"In the preview prompt {line[:60]!r}, {error}") from None
        return prompts

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.preview_size < 64:
            raise SBAError("preview_size must be 0, or 64 at least.")
        if len(self.prompts) > MAX_PROMPTS:
            raise SBAError(f"preview_prompts must have at most {MAX_PROMPTS} lines.")


@dataclass(frozen=True)
class SteerSettings(Settings):
    down: float = _setting(1.0, "Multiplies the strength in the UNet's down blocks.", **_FACTOR)
    middle: float = _setting(1.0, "Multiplies the strength in its middle block.", **_FACTOR)
    up: float = _setting(1.0, "Multiplies the strength in its up blocks.", **_FACTOR)
    blocks: str = _setting(
        "",
        "Factors for single blocks, in place of those three: up.0.1=1.5, down.2.1=0. SBA Inspect "
        "lists the names.",
        longest=2000,
        advanced=True,
    )
    start: float = _setting(
        0.0,
        "Where in the sampling it begins to act, from 0 at pure noise to 1 at the end.",
        **_SHARE,
    )
    end: float = _setting(1.0, "Where it stops acting.", **_SHARE)
    ramp: str = _setting(
        "none",
        "From start to end, the strength can rise from zero, or fall to zero.",
        choices=("none", "rise", "fall"),
        advanced=True,
    )
    force_open: bool = _setting(
        False, "Use a locked adapter even if the prompt lacks its trigger.", advanced=True
    )

    @property
    def is_timed(self) -> bool:
        return (self.start, self.end, self.ramp) != (0, 1, "none")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start >= self.end:
            raise SBAError("start must be below end.")


@dataclass(frozen=True)
class LockSettings(Settings):
    trigger: str = _setting(
        "",
        "New triggers, separated by commas. They change which prompts open the lock, and nothing "
        "that was learned. Empty keeps the adapter's own.",
        longest=MAX_TRIGGER,
        advanced=True,
    )
    lock: str = _setting(
        "keep",
        "on makes the adapter act only on prompts with a trigger, and off on every prompt.",
        choices=("keep", "on", "off"),
        advanced=True,
    )


@dataclass(frozen=True)
class InspectSettings(Settings):
    prompt: str = _setting("", "The prompt to show the gates and the lock for.", **_PROMPT)


@dataclass(frozen=True)
class SampleSettings(Settings):
    prompt: str = _setting("", "What to draw. Include the trigger.", **_PROMPT)
    negative: str = _setting("", "What to steer away from.", **_PROMPT)
    width: int = _setting(0, "0 takes the width that was trained.", between=(0, 4096))
    height: int = _setting(0, "0 takes the height that was trained.", between=(0, 4096))
    steps: int = _setting(20, "Sampler steps.", between=(1, 1000))
    cfg: float = _setting(7.0, "The guidance.", between=(1.0, 30.0))
    seed: int = _setting(0, "Of the first picture. Each further one adds 1.", between=(0, MAX_SEED))
    pictures: int = _setting(
        1, "How many. Several get their seeds as numbers.", between=(1, 10_000)
    )

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.pictures)


@dataclass(frozen=True)
class ExportSettings(Settings):
    prompt: str = _setting(
        "",
        "A prompt like those that the LoRA is for. The trigger is added if it is missing.",
        **_PROMPT,
    )
    size: int = _setting(
        0,
        "The side of the square pictures that it is fitted on. 0 takes the size that was trained.",
        between=(0, 4096),
        step=64,
        advanced=True,
    )
    pictures: int = _setting(2, "How many it is fitted on.", between=(1, 64), advanced=True)
    steps: int = _setting(12, "Sampler steps for each.", between=(2, 100), advanced=True)
    cfg: float = _setting(3.0, "Their guidance.", between=(1.0, 30.0), step=0.1, advanced=True)


TRAINING_GROUPS = (
    DatasetSettings,
    TrainSettings,
    EpochSettings,
    WatchSettings,
    AdapterSettings,
    ModelSettings,
)
TRAINING_SETTINGS = {s.name: s for group in TRAINING_GROUPS for s in group.describe()}


def checked_settings(values: Mapping[str, Any], other_names: Iterable[str] = ()) -> dict[str, Any]:
    """Check settings of training by name, and return them in their own types."""
    for name in values.keys() - TRAINING_SETTINGS.keys():
        near = get_close_matches(name[:50], [*TRAINING_SETTINGS, *other_names], 1)
        remedy = f"Write {near[0]} if that is meant" if near else "sba train --help lists them"
        raise SBAError(f"there is no setting {name!r:.50}. {remedy}.")
    if values.get("steps") and values.get("epochs"):
        raise SBAError("steps and epochs both give the run's length. Set one of them to 0.")
    return {name: TRAINING_SETTINGS[name].converted(value) for name, value in values.items()}
