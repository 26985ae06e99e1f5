"""The denoising objective."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import SBAError

_LEAN = 1.5


@dataclass(frozen=True)
class NoiseSchedule:
    alphas_cumprod: Tensor  # [timesteps]
    v_prediction: bool

    @classmethod
    def checked(
        cls, prediction: str, alphas_cumprod: Tensor | None, in_channels: int
    ) -> "NoiseSchedule":
        """Build a host's schedule, or refuse an objective that the loop does not compute."""
        if in_channels != 4:
            raise SBAError("Inpainting and editing models cannot be trained. Use their base model.")
        if alphas_cumprod is None or prediction not in ("epsilon", "v_prediction"):
            raise SBAError(
                "This model's noise schedule (EDM, LCM or flow) cannot be trained. "
                "Use an epsilon or v-prediction SDXL model."
            )
        return cls(alphas_cumprod.float().cpu(), prediction == "v_prediction")

    def __len__(self) -> int:
        return len(self.alphas_cumprod)

    def describe(self) -> str:
        terminal = " and zero terminal SNR" if self.alphas_cumprod[-1] < 1e-6 else ""
        return ("v-prediction" if self.v_prediction else "epsilon prediction") + terminal

    def between(self, least: int, most: int) -> range:
        """Return the timesteps of a range that is given out of 1,000."""
        start = least * len(self) // 1000
        return range(start, max(start + 1, (most + 1) * len(self) // 1000))

    def draw(
        self, span: range, count: int, generator: torch.Generator, evenly: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Draw timesteps, and weights under which their expected loss is an even draw's.

        Epsilon's loss can fall most where there is little noise, so more are drawn there.
        """
        lean = 1.0 if evenly or self.v_prediction else _LEAN
        u = torch.rand(count, generator=generator, dtype=torch.float64)
        return span.start + (len(span) * u**lean).long(), (lean * u ** (lean - 1)).float()

    def min_snr_weights(self, t: Tensor, gamma: float) -> Tensor:
        """min(SNR, gamma) on the clean picture's error (Hang et al., 2023), put on the target's."""
        kept = self.alphas_cumprod[t]
        snr = kept / (1 - kept)
        return snr.clamp(max=gamma) / (snr + 1) if self.v_prediction else (gamma / snr).clamp(max=1)

    def noisy_and_target(self, x0: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the UNet's input at timesteps `t`, and what it should answer."""
        kept = self.alphas_cumprod[t].view(-1, 1, 1, 1)
        alpha, sigma = kept.sqrt(), (1 - kept).sqrt()
        target = alpha * noise - sigma * x0 if self.v_prediction else noise
        return alpha * x0 + sigma * noise, target
