"""Detects the files in other trainers' directories that are not training images.

Paths are relative to the dataset directory, whose own name is never matched. A directory that these
rules exclude can therefore still be used, by passing it as the dataset directory.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from kgen.media.images import IMAGE_SUFFIXES

PREVIEWS_SUFFIX = "-previews"
REPEATS_DIRECTORY = re.compile(r"([0-9]{1,3})_(.*)")  # a longer number is a year or a date
REGULARIZATION_REASON = "regularization images, which kgen does not use"
PREVIEW_REASON = "a preview that `kgen train` generated"

_PREVIEW_FILE = re.compile(rf"(^|/)([^/]+){PREVIEWS_SUFFIX}/\2-[\d-]+\.png$")
_ONETRAINER_LABEL = re.compile(r"-(mask|cond)label\d*$", re.IGNORECASE)
_AI_TOOLKIT_CACHES = "_latent_cache", "_t_e_cache", "_clip_vision_cache"
_IMAGE_DIRECTORY_SUFFIX = r"[ _-]?(images?|imgs?|data|dataset|set|dir)"
_REGULARIZATION_DIRECTORY = re.compile(
    rf"(\d+_)?(regs?({_IMAGE_DIRECTORY_SUFFIX})?|(class|prior){_IMAGE_DIRECTORY_SUFFIX})|.*regulari[sz]ation.*"
    r"|regs?[_-].*|\D.*[_-]regs?"
)
_CONDITIONING_DIRECTORY = re.compile(
    rf"(masks?|controls?|conditioning)({_IMAGE_DIRECTORY_SUFFIX})?[ _-]?\d*"
)
_OUTPUT_DIRECTORY = re.compile(r"models?|outputs?|workspace")
_OUTPUT_ENTRY = re.compile(r".*\.(safetensors|ckpt|pt)|backup|tensorboard")
# The step or epoch and the prompt index, as kohya, ai-toolkit and OneTrainer write them.
_SAMPLE_FILE = re.compile(r"(^|_)e?\d{6}_\d\d[_.]|__\d{9}_\d+\.|-training-sample-")


def is_image_name(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in (*IMAGE_SUFFIXES, ".gif")


def is_preview_name(name: str) -> bool:
    return bool(_PREVIEW_FILE.search(name))


def get_file_exclusion(name: str) -> str | None:
    """Return the reason to exclude the file `name`, based on its name, or None."""
    if label := _ONETRAINER_LABEL.search(PurePosixPath(name).stem):
        kind = "a mask" if label[1].lower() == "mask" else "a conditioning image"
        return f"{kind} for OneTrainer, which kgen does not use"
    return PREVIEW_REASON if is_preview_name(name) else None


def iterate_parents(name: str) -> Iterator[str]:
    """Yield `a/` and `a/b/` for `a/b/c.png`."""
    return (name[: separator.end()] for separator in re.finditer("/", name))


def _get_image_stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


class _DirectoryTree:
    def __init__(self, names: Collection[str]) -> None:
        self.files = defaultdict[str, list[str]](list)  # by directory, at any depth
        self._stem_counts = defaultdict[str, int](int)
        self._output_directories = set[str]()
        self._has_repeats_directory = False
        for name in names:
            parents, parts = list(iterate_parents(name)), name.lower().split("/")
            for directory in parents:
                self.files[directory].append(name)
            for directory, entry in zip(["", *parents], parts, strict=True):
                if _OUTPUT_ENTRY.fullmatch(entry):
                    self._output_directories.add(directory)
            if is_image_name(name):
                self._stem_counts[_get_image_stem(name)] += 1
                self._has_repeats_directory |= any(map(REPEATS_DIRECTORY.fullmatch, parts[:-1]))

    def _contains_samples(self, directory: str) -> bool:
        """Return whether `directory` contains a trainer's generated samples.

        A user's `samples/` directory may be training data, so the name alone is not sufficient.
        """
        *parents, _, _ = directory.lower().split("/")
        files = self.files[directory]
        if any(_SAMPLE_FILE.search(posixpath.basename(name)) for name in files):
            return True
        if any(name.lower().endswith((".txt", ".caption")) for name in files):
            return False
        return (
            "".join(f"{part}/" for part in directory.split("/")[:-2]) in self._output_directories
            or any(map(_OUTPUT_DIRECTORY.fullmatch, parents))
            or (
                self._has_repeats_directory
                and not any(map(REPEATS_DIRECTORY.fullmatch, parents))
                and not self._contains_repeats_directory(directory)
            )
        )

    def _contains_repeats_directory(self, directory: str) -> bool:
        children = (name.removeprefix(directory).partition("/") for name in self.files[directory])
        return any(slash and REPEATS_DIRECTORY.fullmatch(child) for child, slash, _ in children)

    def _contains_conditioning_images(self, directory: str) -> bool:
        """Return whether `directory` has only uncaptioned images named after other images."""
        files = [name for name in self.files[directory] if not name.endswith(".npz")]
        return all(
            is_image_name(name) and self._stem_counts[_get_image_stem(name)] > 1 for name in files
        )

    def get_exclusion(self, directory: str) -> str | None:
        name = PurePosixPath(directory).name.lower()
        if name == "_controls":
            return "control images of ai-toolkit, which kgen does not use"
        if name in _AI_TOOLKIT_CACHES:
            return "a cache of ai-toolkit"
        if _REGULARIZATION_DIRECTORY.fullmatch(name) or (
            name in ("class", "prior") and self._contains_repeats_directory(directory)
        ):
            return REGULARIZATION_REASON
        if name in ("sample", "samples") and self._contains_samples(directory):
            return "sample images that a trainer generated"
        if _CONDITIONING_DIRECTORY.fullmatch(name) and self._contains_conditioning_images(
            directory
        ):
            return "masks or control images, which kgen does not use"
        return None


def find_excluded_directories(names: Collection[str]) -> dict[str, str]:
    """Map each outermost directory that holds no training images, as `a/b/`, to the reason."""
    tree, excluded_directories = _DirectoryTree(names), dict[str, str]()
    for directory in sorted(tree.files):
        is_outermost = excluded_directories.keys().isdisjoint(iterate_parents(directory))
        if is_outermost and (reason := tree.get_exclusion(directory)):
            excluded_directories[directory] = reason
    return excluded_directories
