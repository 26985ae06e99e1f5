"""The denoising objective."""

from dataclasses import dataclass

from torch import Tensor

from ..errors import SBAError


@dataclass(frozen=True)
class NoiseSchedule:
    alphas_cumprod: Tensor  # [timesteps]
    v_prediction: bool

    @classmethod
    def checked(
        cls, prediction: str, alphas_cumprod: Tensor | None, in_channels: int
    ) -> "NoiseSchedule":
        """A host's schedule, unless its model has an objective that the loop does not compute."""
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

    def noisy_and_target(self, x0: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The UNet's input at timesteps `t`, and what it should answer."""
        kept = self.alphas_cumprod[t].view(-1, 1, 1, 1)
        alpha, sigma = kept.sqrt(), (1 - kept).sqrt()
        target = alpha * noise - sigma * x0 if self.v_prediction else noise
        return alpha * x0 + sigma * noise, target
