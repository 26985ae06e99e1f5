"""Translating a training config of kohya's sd-scripts, or of the kohya_ss GUI, to our settings."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from ..errors import SBAError
from ..prompt_lines import sampler_name
from ..settings import TRAINING_SETTINGS, WatchSettings

# Options that mean the same here, with our name for each.
_NUMBERS = {
    "network_dim": "rank",
    "train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulation",
    "seed": "seed",
    "min_snr_gamma": "min_snr",
    "noise_offset": "noise_offset",
    "min_timestep": "min_timestep",
    "prior_loss_weight": "regularisation_weight",
    "keep_tokens": "keep_tags",
    "caption_tag_dropout_rate": "tag_dropout",
    "save_every_n_steps": "keep_every",
    "sample_every_n_steps": "preview_every",
}
_SWITCHES = {"flip_aug": "flip", "shuffle_caption": "shuffle_tags"}
# The first that is not 0 wins, as it does in kohya. `epoch` is the GUI's.
_LENGTHS = {"max_train_epochs": "epochs", "max_train_steps": "steps", "epoch": "epochs"}
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
}
# Schedules that are one of ours while their parameter is 1.
_SPECIAL_SCHEDULES = {
    "cosine_with_restarts": ("lr_scheduler_num_cycles", "cosine"),
    "polynomial": ("lr_scheduler_power", "linear"),
}
# Why the other options are not used, by patterns of their names. The first match counts.
_REASONS = {
    "A LoRA's rates and optimizer do not suit an SBA, which keeps its own lr and optimizer": (
        "learning_rate unet_lr optimizer* network_alpha max_grad_norm *_lr_weight loraplus_*"
    ),
    "Memory, speed and number formats are chosen for the card": (
        "*cache* *_precision full_bf16 full_fp16 fp8_* xformers sdpa mem_eff_* *no_half_vae "
        "gradient_checkpointing lowram highvram *data_loader* vae_batch_size dynamo_* num_* "
        "torch_compile multi_gpu gpu_ids main_process_port"
    ),
    "The text encoders are not trained": "*text_encoder* learning_rate_te* *train_unet_only",
    "An SBA has its own shape, which SBA Inject or the command's options set": (
        "network_* LoRA_type LyCORIS_* lora_* conv_* block_* *_dropout factor unit train_on_input"
    ),
    "The model decides this": "v2 sdxl v_parameterization zero_terminal_snr clip_skip vae",
    "Buckets, captions and masks are found from the dataset": (
        "*bucket* caption_exten?ion max_token_length masked_loss in_json"
    ),
    "Intervals are in steps here, as keep_every and preview_every": "s*_every_n_epochs",
    "A run writes its own log, states and metadata": (
        "save_* log* *wandb* resume* metadata_* no_metadata training_comment huggingface_*"
    ),
    "Files and folders are chosen in the nodes, or on the command line": (
        "*_dir pretrained_model_name_or_path dataset_config output_name"
    ),
}
_NO_EQUIVALENT = "There is no equivalent"
_KNOWN = {*_NUMBERS, *_SWITCHES, *_LENGTHS, "learning_rate", "unet_lr", "lr_scheduler"} | {
    *("pretrained_model_name_or_path", "train_data_dir", "dataset_config", "output_dir"),
    *("network_module", "network_alpha", "optimizer_type", "LoRA_type", "sample_prompts"),
}
_SHARED = {"resolution", "max_timestep", "optimizer"}  # further names that both have
_PROMPT_FILE = re.compile(r".*\.(txt|toml|json)", re.IGNORECASE)


def _flattened(table: Mapping[str, Any]) -> dict[str, Any]:
    """Take the options out of their sections, whose names mean nothing to kohya."""
    options: dict[str, Any] = {}
    for name, value in table.items():
        options.update(value if isinstance(value, dict) else {name: value})
    return options


def is_kohya_config(table: Mapping[str, Any]) -> bool:
    """Whether more of its names are kohya's than ours. One stray name is a mistake in a recipe."""
    names, ours = _flattened(table).keys(), {*TRAINING_SETTINGS, "model", "dataset", "output"}
    if "datasets" in names:  # kohya's other kind of config
        return False
    return len(names & (_KNOWN - ours)) > len(names & (ours - _KNOWN - _SHARED))


def _is_off(value: Any) -> bool:
    """Whether an option asks for nothing. The GUI saves every option, used or not."""
    return not value or (isinstance(value, str) and value.lower() in ("0", "none", "no", "false"))


def _as_number(option: str, value: Any) -> float:
    """Read a number, which the GUI may have saved as text. A whole one is returned as an int."""
    if type(value) is int and abs(value) < 2**63:
        return value
    if isinstance(value, str | float):
        with suppress(ValueError):
            if math.isfinite(number := float(value)):
                return int(number) if number.is_integer() else number
    raise SBAError(f"{option} must be a number, not {value!r:.50}.")


class KohyaConfig:
    """A config's `settings` by our names, and a `report` on the options that gave none.

    Paths differ by host, so the caller reads them with `take_text`, before it asks for the report.
    """

    def __init__(self, table: Mapping[str, Any], samplers: Collection[str]) -> None:
        """Translate the table. `samplers` are those that the host's previews have."""
        self.settings: dict[str, Any] = {}
        self.prompt_file = ""  # where the sample prompts are, if not in the config
        self._options = {k: v for k, v in _flattened(table).items() if v not in (None, "")}
        self._unused: dict[str, list[str]] = defaultdict(list)  # by reason

        if self.take_text("noise_offset_type") == "Multires":  # the GUI then leaves it out
            self._options.pop("noise_offset", None)
        for option, name in _NUMBERS.items():
            if (number := self._take_number(option)) is not None:
                self._set(name, number, option)
        for option, name in _SWITCHES.items():
            if option in self._options:
                self._set(name, not _is_off(self._options.pop(option)), option)
        if not _is_off(self._options.pop("alpha_mask", None)):
            self._set("masks", "alpha", "alpha_mask")
        if end := self._take_number("max_timestep"):
            self._set("max_timestep", end - 1, "max_timestep")  # kohya's is one past the last
        self._translate_caption_dropout()
        self._translate_resolution()
        self._translate_length()
        self._translate_schedule()
        self._translate_previews(samplers)

    def take_text(self, option: str) -> str:
        """Return an option's text, or an empty one, and count the option as used."""
        if not isinstance(text := self._options.pop(option, ""), str):
            raise SBAError(f"{option} must be text in quotes, not {text!r:.50}.")
        return text.strip()

    def leave_out(self, option: str, reason: str) -> None:
        self._unused[reason].append(option)

    def set_prompts(self, text: str) -> None:
        """Take sample prompts for the previews, unless previews would refuse them."""
        try:
            WatchSettings(preview_prompts=text)
        except SBAError as error:
            self.leave_out("sample_prompts", str(error).removesuffix("."))
        else:
            self.settings["preview_prompts"] = text

    def report(self) -> list[str]:
        """Return a line for each reason. It names options but no values, which may be secrets."""
        unused = defaultdict(list, {reason: [*names] for reason, names in self._unused.items()})
        for option, value in self._options.items():
            if not _is_off(value):
                unused[_reason_for(option)].append(option[:50])
        return [f"{', '.join(names)}: {reason}." for reason, names in unused.items()]

    def _take_number(self, option: str) -> float | None:
        return _as_number(option, self._options.pop(option)) if option in self._options else None

    def _set(self, name: str, value: Any, option: str) -> None:
        try:
            self.settings[name] = TRAINING_SETTINGS[name].converted(value)
        except SBAError as error:
            self.leave_out(option, f"Here, {str(error).removesuffix('.')}")

    def _translate_caption_dropout(self) -> None:
        option = "caption_dropout_rate"
        if rate := self._take_number(option):
            self._set("caption_dropout", rate, option)
        elif rate == 0:
            self.leave_out(option, "An SBA's gates need some empty captions, so 0 is not taken")

    def _translate_resolution(self) -> None:
        """Turn a side, or a width and a height, into the side of a square of that area."""
        for option in ("max_resolution", "resolution"):
            if (value := self._options.pop(option, None)) is None:
                continue
            parts = value if isinstance(value, list) else re.split("[,x]", str(value))
            sides = [_as_number(option, part) for part in parts]
            if len(sides) not in (1, 2) or not all(0 < side < 1e6 for side in sides):
                raise SBAError(f"{option} must be like 1024 or '1024,1024', not {value!r:.50}.")
            self._set("resolution", round(math.sqrt(sides[0] * sides[-1])), option)

    def _translate_length(self) -> None:
        given = [(option, n) for option in _LENGTHS if (n := self._take_number(option))]
        if not given:
            return
        (winner, count), *others = given
        self.settings.update(steps=0, epochs=0)
        self._set(_LENGTHS[winner], count, winner)
        for option, _ in others:
            self.leave_out(option, f"{winner} gives the length, as it does in kohya")

    def _translate_schedule(self) -> None:
        kind = self.take_text("lr_scheduler")
        schedule = _SCHEDULES.get(kind)
        if kind in _SPECIAL_SCHEDULES:
            parameter, plain = _SPECIAL_SCHEDULES[kind]
            schedule = plain if self._take_number(parameter) in (None, 0, 1) else None
        if schedule:
            self.settings["lr_schedule"] = schedule
        elif kind:
            self.leave_out("lr_scheduler", "The rates fall once, by a line or a cosine, or stay")

        count, percent = self._take_number("lr_warmup_steps"), self._take_number("lr_warmup")
        steps = self.settings.get("steps")
        if kind == "constant":
            self.settings["warmup"] = 0.0
        elif count and count < 1:  # a share already
            self._set("warmup", count, "lr_warmup_steps")
        elif count and steps:
            self._set("warmup", count / steps, "lr_warmup_steps")
        elif count:
            self.leave_out("lr_warmup_steps", "warmup is a share of the steps, which are not given")
        elif percent is not None or count is not None:
            self._set("warmup", (percent or 0) / 100, "lr_warmup")

    def _translate_previews(self, samplers: Collection[str]) -> None:
        if _PROMPT_FILE.fullmatch(prompts := self.take_text("sample_prompts")):
            self.prompt_file = prompts
        elif prompts:
            self.set_prompts(prompts)
        if (sampler := sampler_name(self.take_text("sample_sampler"))) in samplers:
            self.settings["preview_sampler"] = sampler
        elif sampler:
            self.leave_out("sample_sampler", "Previews lack that sampler here")


def _reason_for(option: str) -> str:
    for reason, patterns in _REASONS.items():
        if any(fnmatchcase(option, pattern) for pattern in patterns.split()):
            return reason
    return _NO_EQUIVALENT
