"""Classifier of terrain and time of day, trained on rendered images only."""

import random
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training.fit import DEVICE, fit, save_atomically, seed_everything
from training.render import LIGHTING_BY_TIME, SceneLabels, render_landscape
from training.terrain import TERRAINS, build_world

CLASSIFIER_DIRECTORY = Path("runs/judge").absolute()
RESOLUTION = 96
WORLD_COUNT = 48
VIEWS_PER_WORLD = 100
STEPS = 2_500
BATCH_SIZE = 32


def render_held_out_views(
    seed_prefix: str, world_count: int, views_per_world: int, resolution: int
) -> Iterator[tuple[Tensor, Tensor, SceneLabels]]:
    """Yield (3×H×W RGB in [0, 1], H×W disparity, labels), cycling through the terrains by world.

    The worlds are excluded from all of `mini`'s training sets.
    """
    for index in range(world_count):
        seed_everything(f"{seed_prefix} {index}")
        terrain = list(TERRAINS)[index % len(TERRAINS)]
        world = build_world(terrain)
        yield from [
            render_landscape(world, terrain, resolution, resolution) for _ in range(views_per_world)
        ]


class SceneClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels in ((3, 24), (24, 48), (48, 64), (64, 96)):
            layers += [
                nn.Conv2d(in_channels, out_channels, 3, 2, 1),
                nn.GroupNorm(1, out_channels),
                nn.ReLU(),
            ]
        self.features = nn.Sequential(*layers, nn.Conv2d(96, 96, 3, 1, 1), nn.ReLU())
        self.head = nn.Linear(96, len(TERRAINS) + len(LIGHTING_BY_TIME))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the terrain logits and time-of-day logits for N×3×H×W `images` in [0, 1]."""
        resized = F.interpolate(
            images.to(DEVICE), (RESOLUTION, RESOLUTION), mode="bilinear", antialias=True
        )
        # The square root brightens night scenes.
        features = self.features(2 * resized.clamp(min=1e-3).sqrt() - 1)
        return (
            self.head(features.mean((2, 3)))
            .float()
            .split([len(TERRAINS), len(LIGHTING_BY_TIME)], 1)
        )

    def predict_labels(self, image: Tensor) -> tuple[str, str]:
        terrain, time = (int(logits.argmax()) for logits in self(image[None]))
        return list(TERRAINS)[terrain], list(LIGHTING_BY_TIME)[time]


def load_or_train_classifier(directory: Path) -> SceneClassifier:
    """Return the classifier, caching its dataset and checkpoint in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    if not (dataset_path := directory / "scenes.pt").exists():
        rendered_images, _, scenes = zip(
            *render_held_out_views(
                "judge",
                world_count=WORLD_COUNT,
                views_per_world=VIEWS_PER_WORLD,
                resolution=RESOLUTION,
            ),
            strict=True,
        )
        ground_truth = [
            (list(TERRAINS).index(s.terrain), list(LIGHTING_BY_TIME).index(s.time)) for s in scenes
        ]
        save_atomically(
            (torch.stack(rendered_images).half(), torch.tensor(ground_truth)), dataset_path
        )
    images, labels = torch.load(dataset_path, weights_only=True)
    seed_everything("judge")
    classifier = SceneClassifier()

    def compute_loss(_progress: float) -> Tensor:
        indices = random.choices(range(len(labels)), k=BATCH_SIZE)
        crop_size = random.randint(3 * RESOLUTION // 4, RESOLUTION)
        top, left = (
            random.randint(0, RESOLUTION - crop_size),
            random.randint(0, RESOLUTION - crop_size),
        )
        batch = images[indices, :, top : top + crop_size, left : left + crop_size].float()
        logits = classifier(batch.flip(3) if random.random() < 0.5 else batch)
        pairs = zip(logits, labels[indices].T.to(DEVICE), strict=True)
        return torch.stack([F.cross_entropy(*pair, label_smoothing=0.05) for pair in pairs]).sum()

    fit(
        classifier,
        compute_loss,
        steps=STEPS,
        learning_rate=2e-3,
        checkpoint=directory / "judge.pt",
        seed=0,
    )
    return classifier
