import json
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kgen.models.catalog import BUILT_IN_DIRECTORY
from tests.support import ROOT, read_video_frames, write_rows


def get_runtime_distributions():
    """Return the distributions that `pip install .` installs without extras."""
    pending = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pending, found = list(map(Requirement, pending)), set()
    while pending:
        requirement = pending.pop()
        if (name := canonicalize_name(requirement.name)) not in found:
            found.add(name)
            pending += [
                item
                for item in map(Requirement, metadata.requires(name) or ())
                if not item.marker or item.marker.evaluate({"extra": ""})
            ]
    return found


def get_development_modules():
    runtime_distributions = get_runtime_distributions() | {"kgen-cli"}
    return [
        module
        for module, distributions in metadata.packages_distributions().items()
        if not runtime_distributions & set(map(canonicalize_name, distributions))
    ]


def test_the_wheel_runs_each_family_in_a_users_environment(
    home, photo, sdxl, kandinsky, klein, z_image, video_model_factory
):
    """Run without the suite's environment variables, imports and development packages."""
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", home, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {
            "kgen",
            "kgen_cli",
        }
        wheel.extractall(home / "site")
    absent_modules = get_development_modules()
    assert {"scipy", "skimage", "pytest"} <= set(absent_modules)
    (home / "site/sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent_modules}))"
    )
    environment = {"PATH": os.defpath, "HOME": str(home), "PYTHONPATH": str(home / "site")}
    environment["OMP_NUM_THREADS"] = "1"  # other tests use the other cores

    def run(*arguments):
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    assert run("-c", "import kgen; print(kgen.__file__)").startswith(str(home))
    run("-m", "kgen", "init")
    job = {"prompt": "fog", "size": "64x64", "steps": 1}
    video_job = job | {"task": "img2vid", "image": "photo.png", "frames": 1}
    write_rows(
        {"recipe": "scenes.yaml", "model": "mini", "fps": 1, "size": "64x64", "output": "a.mp4"},
        *(job | {"model": str(model)} for model in (sdxl, kandinsky, klein, z_image)),
        *(video_job | {"model": str(video_model_factory(kind))} for kind in ("distilled", "TI2V")),
        {"task": "upscale", "video": "a.mp4", "model": "lanczos", "output": "b.mp4"},
    )
    results = run("-m", "kgen", "batch", "rows.jsonl", "--json").splitlines()
    assert sorted(json.loads(result)["line"] for result in results) == list(range(1, 9))
    assert len(read_video_frames("a.mp4")) == len(read_video_frames("b.mp4")) == 16


def test_the_built_in_weights_stay_small():
    whole, video = (
        sum(path.stat().st_size for path in directory.rglob("*.*"))
        for directory in (BUILT_IN_DIRECTORY, BUILT_IN_DIRECTORY / "video")
    )
    assert whole - video < 40_000_000 and video < 10_000_000
