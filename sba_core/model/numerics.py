"""What differs in the arithmetic from one card or launcher to the next, as training meets it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.backends import cuda

_HEAD_WIDTH = 64  # SDXL's


@contextmanager
def safe_kernels() -> Iterator[None]:
    """Within the `with`, sums are in fp32 and attention does not go through cuDNN.

    ComfyUI turns on 16-bit sums for the whole process: in unfused attention always, and in matmuls
    under --fast. cuDNN's attention is torch's choice on some cards, and its backward can give NaN.
    """
    matmul = cuda.matmul
    with ExitStack() as undo:
        undo.callback(setattr, matmul, "allow_fp16_accumulation", matmul.allow_fp16_accumulation)
        matmul.allow_fp16_accumulation = False
        for switch, was_on in (
            (cuda.allow_fp16_bf16_reduction_math_sdp, cuda.fp16_bf16_reduction_math_sdp_allowed()),
            (cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled()),
        ):
            undo.callback(switch, was_on)
            switch(False)
        yield


def keeps_attention_scores(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether attention with gradients has no fused kernel here, as on a Mac or an older Radeon."""
    if device.type != "cuda":
        return device.type == "mps"
    x = torch.empty(1, 1, 64, _HEAD_WIDTH, device=device, dtype=dtype, requires_grad=True)
    call = cuda.SDPAParams(x, x, x, None, 0.0, False, False)
    return not (cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call))


def nan_remedy(first: str, dtype: torch.dtype) -> str:
    """Return the advice for a result that is not a number. Only fp16 overflows by its format."""
    if dtype != torch.float16:
        return f"{first}."
    return f"{first}, or set the model's dtype to bf16: in ComfyUI, with SBA Load SDXL."
