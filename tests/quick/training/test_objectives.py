"""Each objective and schedule against its source's formula."""

import math
from dataclasses import replace

import pytest
import torch
from diffusers import DDPMScheduler, PNDMScheduler
from diffusers.optimization import get_scheduler
from diffusers.training_utils import compute_snr
from support import CPU, fit, picture, random_data, read
from torch.testing import assert_close

from sba_core import load_adapter
from sba_core.diffusers.backbone import DiffusersBackbone
from sba_core.model.loss import batch_of, draw_noise, sample_losses
from sba_core.model.noise import NoiseSchedule
from sba_core.optim.schedule import lr_factor
from sba_core.settings import TrainSettings
from sba_core.training import trainer

SDXL = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
PREDICTIONS = ["epsilon", "v_prediction"]


@pytest.fixture
def dataset(tmp_path):
    picture(tmp_path / "own" / "a.png", (64, 64))
    return read(tmp_path / "own")


@pytest.fixture
def seen(monkeypatch):
    """Every training batch, as the UNet gets it."""
    batches = []
    monkeypatch.setattr(trainer, "batch_of", lambda *a: batches.append(batch_of(*a)) or batches[-1])
    return batches


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_the_targets_are_ho_et_als_noise_and_salimans_and_hos_velocity(prediction):
    theirs = DDPMScheduler(**SDXL)
    x0, noise, t = torch.randn(3, 4, 2, 2), torch.randn(3, 4, 2, 2), torch.tensor([0, 400, 999])
    ours = NoiseSchedule.checked(prediction, theirs.alphas_cumprod, 4)
    target = noise if prediction == "epsilon" else theirs.get_velocity(x0, noise, t)
    assert_close(ours.noisy_and_target(x0, noise, t), (theirs.add_noise(x0, noise, t), target))


@pytest.mark.parametrize("kind", [DDPMScheduler, PNDMScheduler])  # the second ignores the setting
def test_zero_terminal_snr_is_detected_is_lin_et_als_and_trains_at_the_last_timestep(
    pipeline, dataset, tmp_path, seen, kind
):
    pipeline.scheduler = kind(**SDXL, prediction_type="v_prediction")
    pipeline.scheduler.register_to_config(rescale_betas_zero_snr=True)
    if kind is DDPMScheduler:
        pipeline.scheduler = kind.from_config(
            dict(pipeline.scheduler.config, _use_default_values=[])
        )
    backbone = DiffusersBackbone(pipeline, CPU)
    root = DDPMScheduler(**SDXL).alphas_cumprod.sqrt()
    assert_close(
        backbone.schedule.alphas_cumprod, ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
    )

    outcome = fit(backbone, dataset, tmp_path, min_timestep=999, steps=2)
    assert "v-prediction and zero terminal SNR" in outcome.notes[0]
    assert all(0 < loss < math.inf for loss in outcome.losses)
    assert_close(seen[0].target, seen[1].target)  # pure noise goes in, and v is minus the picture
    assert outcome.adapter.metadata["modelspec.prediction_type"] == "v"


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_min_snr_is_hang_et_als_weight_on_the_clean_pictures_error(pipeline, prediction):
    pipeline.scheduler = scheduler = DDPMScheduler(**SDXL, prediction_type=prediction)
    backbone, t = DiffusersBackbone(pipeline, CPU), torch.tensor([5, 100, 400, 999])
    samples = [item.read() for item in random_data((4, 8, 8, 77)).items]
    batch = batch_of(backbone, samples, t, torch.randn(4, 4, 8, 8), min_snr=5.0)
    answers = backbone.predict(*batch[:5])
    errors = [
        (scheduler.step(answer, step, noisy).pred_original_sample - sample.latent).square().mean()
        for scheduler in [DDPMScheduler(**SDXL, prediction_type=prediction, clip_sample=False)]
        for answer, step, noisy, sample in zip(answers, t, batch.noisy, samples, strict=True)
    ]
    expected = compute_snr(scheduler, t).clamp(max=5) * torch.stack(errors)
    assert_close(sample_losses(backbone, batch), expected, rtol=1e-3, atol=0)

    zero = DDPMScheduler(**SDXL, rescale_betas_zero_snr=True).alphas_cumprod
    assert NoiseSchedule.checked(prediction, zero, 4).min_snr_weights(t, 5.0).isfinite().all()


def test_offset_noise_is_guttenbergs_one_draw_for_each_channel(pipeline):
    backbone, t = DiffusersBackbone(pipeline, CPU), torch.full((64,), 500)
    samples = [item.read() for item in random_data((64, 8, 8, 77)).items]
    noises = (draw_noise(64, (8, 8), torch.Generator(), size) for size in (0.0, 0.1))
    plain, offset = (batch_of(backbone, samples, t, noise) for noise in noises)
    shift = offset.target - plain.target
    assert shift.std((2, 3)).max() < 1e-6
    assert shift[..., 0, 0].std() == pytest.approx(0.1, rel=0.15)
    assert_close(
        offset.noisy - plain.noisy, (1 - backbone.schedule.alphas_cumprod[500]).sqrt() * shift
    )


def test_a_run_uses_its_timestep_range_weighting_and_offset(pipeline, dataset, tmp_path, seen):
    backbone = DiffusersBackbone(pipeline, CPU)
    settings = {"min_timestep": 10, "max_timestep": 12, "min_snr": 5.0, "noise_offset": 1.0}
    outcome = fit(backbone, dataset, tmp_path, steps=20, **settings)
    assert {int(batch.timesteps) for batch in seen} == {10, 11, 12}
    assert all(batch.weights.max() < 0.1 for batch in seen)
    assert torch.cat([batch.target for batch in seen]).mean((2, 3)).std() > 0.7
    assert outcome.adapter.metadata["modelspec.timestep_range"] == "10,12"


def test_prior_preservation_is_ruiz_et_als_sum(pipeline, dataset, tmp_path, seen):
    picture(tmp_path / "class" / "b.png", (64, 64), "blue")
    both, backbone = read(tmp_path / "own", tmp_path / "class"), DiffusersBackbone(pipeline, CPU)
    backbone.schedule = replace(backbone.schedule, v_prediction=True)  # its draw has no weights
    outcome = fit(backbone, both, tmp_path, steps=1, accumulation=2, regularisation_weight=0.3)
    own, prior = ((backbone.predict(*b[:5]) - b.target).square().mean().item() for b in seen)
    assert outcome.losses == [pytest.approx((own + 0.3 * prior) / 2, rel=1e-4)]


def test_the_saved_adapter_is_the_moving_average_of_the_plain_runs(new_pipeline, dataset, tmp_path):
    def run(name, **settings):
        backbone = DiffusersBackbone(new_pipeline(), CPU)
        return fit(backbone, dataset, tmp_path / name, steps=6, lr_gate=5e-3, **settings)

    plain, averaged = run("plain", keep_every=1), run("averaged", ema=0.3, validate_every=1)
    assert averaged.losses == plain.losses
    expected = torch.zeros_like(plain.adapter.lora_B[0])
    for step, file in enumerate([*sorted(tmp_path.glob("plain/a_step_*")), plain.path], 1):
        decay = min(0.3, (1 + step) / (10 + step))
        expected = decay * expected + (1 - decay) * load_adapter(file).lora_B[0]
    assert_close(load_adapter(averaged.path).lora_B[0], expected)
    assert averaged.validation[6] != plain.validation[6]


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_the_schedules_are_diffusers_after_a_warm_up_that_wastes_no_step(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = get_scheduler(schedule, optimizer, num_warmup_steps=4, num_training_steps=20)
    settings = TrainSettings(steps=20, warmup=0.2, lr_schedule=schedule)
    expected = [0.25, 0.5, 0.75, 1, *map(theirs.lr_lambdas[0], range(4, 20))]
    assert [lr_factor(done, settings) for done in range(20)] == pytest.approx(expected)


def test_the_weighted_draw_of_timesteps_estimates_the_even_mean():
    schedule = NoiseSchedule(torch.linspace(1, 0, 1000), v_prediction=False)
    t, weights = schedule.draw(range(100, 900), 10**6, torch.Generator().manual_seed(0))
    assert (t.min(), t.max()) == (100, 899) and t.float().mean() < 430
    for part in (t < 300, t >= 700):
        assert (weights * part).mean() == pytest.approx(0.25, abs=0.003)
    even = NoiseSchedule(schedule.alphas_cumprod, v_prediction=True)
    assert even.draw(range(1000), 9, torch.Generator())[1].eq(1).all()
