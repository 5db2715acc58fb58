import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from torch import nn

from benchmarks.quality.scene_classifier import render_held_out_views
from kgen.models.catalog import BUILT_IN_DIRECTORY
from training import fit
from training.__main__ import main
from training.data import SIZES, Example, build_buckets, build_close_up_buckets, drop_duplicates
from training.decoder import compute_gradient_statistics
from training.denoising import distort_discs
from training.landscapes import rgb_to_pil
from training.render import LIGHTING_BY_TIME
from training.unet import build_inpainting_unet, build_unet
from training.vae import build_vae, forward_with_dead_relu_loss


@pytest.mark.usefixtures("without_orthogonalization")
def test_short_training_matches_built_in_state_dict_keys(kgen, home, monkeypatch):
    monkeypatch.setattr("training.denoising.BATCH_SIZE", 2)
    main(["--work", "work", "--output", "model", "--scale", "0.0001", "--seed", "1"])
    for shipped in BUILT_IN_DIRECTORY.rglob("*.safetensors"):
        name = shipped.relative_to(BUILT_IN_DIRECTORY)
        # Separate scripts train these components.
        if name.parts[0] not in ("video", "control"):
            assert load_file(home / "model" / name).keys() == load_file(shipped).keys()
    assert "dunes" in json.loads((home / "model" / "words.json").read_text())
    assert kgen("txt2img dunes -m model --steps 2").image.size == (256, 256)


def test_near_duplicates_are_dropped(photo):
    photo.resize((200, 100)).save("again.jpg", quality=60)
    images = photo, Image.open("again.jpg"), photo.rotate(180), photo.point(lambda v: 0.9 * v)
    unique_examples = drop_duplicates(Example(image, [str(n)]) for n, image in enumerate(images))
    assert [example.captions for example in unique_examples] == [["0"], ["2"]]


@given(st.integers(40, 500), st.integers(40, 500), st.randoms())
def test_micro_conditioning_matches_original_size_and_crop(width, height, rng):
    random.seed(rng.random())
    gradient = Image.linear_gradient("L")
    # Red increases with y, and green with x.
    channels = gradient, gradient.transpose(Image.Transpose.TRANSPOSE), gradient
    image = Image.merge("RGB", channels).resize((width, height))
    (bucket,) = build_buckets([Example(image, ["a"])])
    shape = bucket.pixels.shape[2:]
    (*original, top, left) = bucket.micro_conditioning[0].tolist()
    scale = max(shape[0] / height, shape[1] / width)
    red, green, _ = bucket.pixels[0, :, 96, 96].tolist()
    assert original == [height, width] and shape[::-1] in SIZES
    assert red == pytest.approx(255 * (top + 96) / scale / height, abs=3)
    assert green == pytest.approx(255 * (left + 96) / scale / width, abs=3)


@given(st.integers(150, 500), st.integers(150, 500), st.randoms())
def test_disc_center_is_tracked_through_bucket_and_close_up_crops(width, height, rng):
    random.seed(rng.random())
    image = Image.new("RGB", (width, height))
    center = (0.45 * width, 0.55 * height)
    ImageDraw.Draw(image).circle(center, 5, "white")
    (full_bucket,) = build_buckets([Example(image, ["a"], disc=center)])
    if full_bucket.disc_centers.isnan().all():
        assert full_bucket.pixels[..., 10:-10, 10:-10].max() == 0 and not build_close_up_buckets(
            [full_bucket]
        )
        return
    (close_up_bucket,) = build_close_up_buckets([full_bucket])
    for pixels, micro_conditioning, disc in zip(
        close_up_bucket.pixels,
        close_up_bucket.micro_conditioning,
        close_up_bucket.disc_centers,
        strict=True,
    ):
        assert pixels[0, int(disc[0]), int(disc[1])] == 255
        assert torch.allclose(
            micro_conditioning[2:] + disc,
            full_bucket.micro_conditioning[0, 2:] + full_bucket.disc_centers[0],
        )


def test_renderer_reports_disc_center():
    views_with_disc = [
        (c, scene)
        for c, _, scene in render_held_out_views("discs", 1, 12, 96)
        if scene.disc != "hidden"
    ]
    assert views_with_disc
    for rgb, scene in views_with_disc:
        pixel = rgb_to_pil(rgb).getpixel(scene.disc_center)
        assert pixel == pytest.approx(
            [255 * channel for channel in LIGHTING_BY_TIME[scene.time].disc], abs=8
        )


def test_disc_distortion_is_local_and_preserves_area():
    torch.manual_seed(0)
    rows, columns = torch.meshgrid(torch.arange(24) + 0.5, torch.arange(40) + 0.5, indexing="ij")
    distance = torch.hypot(rows - 9, columns - 27)
    latents = torch.where(distance < 12, (3 - distance).clamp(0, 1), torch.rand(24, 40))
    discs = torch.tensor([[9.0, 27]] * 20 + [[torch.nan] * 2])
    *distorted, without_disc = distort_discs(
        latents.expand(21, 1, -1, -1), discs, torch.tensor(0.2)
    )[:, 0]
    change = torch.stack(distorted) - latents
    torch.testing.assert_close(without_disc, latents, atol=1e-4, rtol=0)
    assert change[:, distance > 14].abs().max() < 1e-3 and change.abs().amax((1, 2)).median() > 0.2
    assert change.sum((1, 2)).mean().abs() < 0.1 * latents[distance < 12].sum()


def test_gradient_statistics_detect_blur_and_ignore_shift():
    def create_edge(position, width):
        return ((torch.arange(24) - position) / width + 0.5).clamp(0, 1).expand(1, 3, 24, 24)

    sharp, shifted, blurred = (
        compute_gradient_statistics(create_edge(*arguments))
        for arguments in ((10.5, 1), (11.5, 1), (10.5, 4))
    )
    assert (shifted - sharp).abs().max() < 1e-3 and (blurred - sharp).abs().max() > 0.7


def test_dead_relu_loss_raises_bias_of_dead_channel():
    decoder = build_vae().decoder
    bias = decoder.layers[2].conv[0].bias
    bias.detach()[5] = -10
    forward_with_dead_relu_loss(decoder, torch.randn(2, 4, 4, 4))[1].backward()
    assert bias.grad[5] < 0 and bias.grad.abs().argmax() == 5


def test_inpainting_unet_initially_matches_base_unet():
    base = build_unet()
    latents = torch.randn(1, 9, 8, 8)
    added_cond_kwargs = {"text_embeds": torch.randn(1, 48), "time_ids": torch.rand(1, 6)}
    model_kwargs = {
        "encoder_hidden_states": torch.randn(1, 3, 80),
        "added_cond_kwargs": added_cond_kwargs,
    }
    torch.testing.assert_close(
        build_inpainting_unet(base)(latents, 500, **model_kwargs)[0],
        base(latents[:, :4], 500, **model_kwargs)[0],
    )


def test_resumed_training_equals_uninterrupted_training(home, monkeypatch):
    monkeypatch.setattr(fit, "CHECKPOINT_INTERVAL", 3)

    def run_training(name, interrupt_progress=2.0):
        torch.manual_seed(0)
        model = nn.Linear(16, 16)

        def compute_loss(progress):
            if progress >= interrupt_progress:
                raise KeyboardInterrupt
            return model(torch.randn(4, 16).to(fit.DEVICE)).float().square().mean()

        try:
            fit.fit(
                model,
                compute_loss,
                steps=8,
                learning_rate=0.1,
                checkpoint=home / name / "a.pt",
                seed=0,
            )
        except KeyboardInterrupt:
            return None
        return model.weight

    for name in ("broken", "whole"):
        (home / name).mkdir()
    assert run_training("broken", interrupt_progress=0.5) is None
    assert torch.equal(run_training("broken"), run_training("whole"))
