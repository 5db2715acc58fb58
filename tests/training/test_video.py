import pytest
import torch
from safetensors.torch import load_file

from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.families.mini_motion import warp_backward
from training import fit, video
from training.rendered_video import RenderedVideo
from training.terrain import build_world


@pytest.mark.usefixtures("without_orthogonalization")
def test_short_training_matches_built_in_video_module_shapes(home, monkeypatch):
    monkeypatch.setattr(video, "BATCH_SIZE", 2)
    monkeypatch.setattr(video, "SIZES", [(64, 32)] * 3)
    video.main(["--work", "work", "--output", "model", "--scale", "0.0001"])
    for name in video.MODULE_CLASSES:
        trained, shipped = (
            load_file(next((directory / name).glob("*.safetensors")))
            for directory in (home / "model", BUILT_IN_DIRECTORY / "video")
        )
        assert {k: v.shape for k, v in trained.items()} == {k: v.shape for k, v in shipped.items()}
        # This weight is zero-initialized.
        assert trained["layers.0.out.weight"].any()


def test_ground_truth_flow_aligns_frames():
    fit.seed_everything("flow")
    world = build_world("sea")
    errors = []
    for _ in range(6):
        rendered_video = RenderedVideo(world, "sea", (128, 96), [0, 0.3, 0.6])
        aligned = warp_backward(
            rendered_video.frames[::2], rendered_video.compute_flow([1, 1], [0, 2])[0]
        )
        predictions = torch.stack([aligned, rendered_video.frames[::2]])
        errors.append(
            (predictions - rendered_video.frames[1])[..., 12:-12, 12:-12].abs().mean((1, 2, 3, 4))
        )
    with_flow, without_flow = sum(errors)
    assert with_flow < 0.5 * without_flow


def test_time_limit_ends_training_early(home, monkeypatch):
    model = torch.nn.Linear(16, 16)
    progress_values = []
    monkeypatch.setattr(fit.time, "monotonic", lambda: len(progress_values))

    def compute_loss(progress):
        progress_values.append(progress)
        return model(torch.ones(16, device=fit.DEVICE)).float().sum()

    for _ in range(2):  # The second call finds that training has finished.
        fit.fit(
            model,
            compute_loss,
            steps=99,
            learning_rate=0.1,
            checkpoint=home / "a.pt",
            seed=0,
            max_seconds=4,
        )
    assert progress_values == pytest.approx([0, 0.25, 0.5, 0.75, 1])
