"""Files that get shared hold no directory, user name or GPS tag of their inputs."""

import json
import shutil
from pathlib import Path

from PIL import Image
from skimage import data

from tests.support import ROOT
from tests.tagged_images import GPS_MARKERS, USER_NAME, find_markers, save_tagged_image

CAPTION = "my own kitchen"


def test_shared_files_contain_no_directory_user_name_or_gps_tag(kgen, home, monkeypatch):
    user_directory = home / USER_NAME
    dataset = user_directory / "private-photos"
    dataset.mkdir(parents=True)
    Path("config.yaml").write_text("models: {mini: {steps: 2}}")
    monkeypatch.setenv("KGEN_CONFIG", "config.yaml")
    photo, rows = Image.fromarray(data.coffee()), []
    for index, suffix in enumerate((".jpg", ".png", ".webp", ".tif", ".heic")):
        image = photo.crop((index * 100, 100, index * 100 + 64, 164))
        path = save_tagged_image(image, dataset / f"{index}{suffix}", orientation=6)
        assert find_markers(path.read_bytes()) >= {USER_NAME.encode(), b"GPSLatitude"}
        assert find_markers(path.read_bytes()) & set(GPS_MARKERS[:2])
        path.with_suffix(".txt").write_text(CAPTION)
        rows.append({"file_name": str(path), "text": "an absolute path"})
    assert find_markers((dataset / "1.png").read_bytes(), str(dataset)) > {str(dataset).encode()}
    (dataset / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (dataset / "damaged.jpg").write_bytes((dataset / "0.jpg").read_bytes()[:300])
    shutil.copy(dataset / "0.jpg", dataset / "undecodable-caption.jpg")
    (dataset / "undecodable-caption.txt").write_bytes("café".encode("cp1252"))
    model = user_directory / "model"
    model.symlink_to(ROOT / "kgen/models/mini")

    kgen(f"curate {dataset} --only size --min-size 0 -o shared/copy --page shared/page.html")
    Path("dataset.toml").write_text(
        f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{home}/images'\n"
        f"[[datasets.subsets]]\nimage_dir = '{dataset}/gone'\nis_reg = true\n"
    )
    Path("images").symlink_to(dataset)
    kgen("curate dataset.toml --only size --min-size 0 -o shared/copy/2 --page shared/page-2.html")
    train_command = (
        f"train {dataset} --device cpu --resolution 64 --rank 1 --layers attention --steps 2"
    )
    kgen(f"{train_command} -m mini --previews 2 -o shared/look.safetensors")
    kgen(f"{train_command} -m {model} --previews 1 --preview dunes -o shared/prompted.safetensors")
    lora = shutil.copy("shared/look.safetensors", dataset)
    kgen(
        f"compare dunes -m {model} --task img2img --image {dataset}/0.jpg --size 32x32 --steps 2 "
        f"--vary lora=none,{lora} -o shared/study/"
    )

    files = {
        path.as_posix(): path.read_bytes() for path in Path("shared").rglob("*") if path.is_file()
    }
    assert files.keys() >= {
        "shared/page.html",
        "shared/copy/4.heic",
        "shared/copy/2/images/0.jpg",
        "shared/study/report.html",
        "shared/study/study.json",
        "shared/look.safetensors",
        "shared/look-previews/look-1.safetensors",
        "shared/look-previews/look-1.png",
        "shared/prompted-previews/prompted-2.png",
    }
    for name, content in files.items():
        private_strings = [str(home), str(ROOT), dataset.name]
        if not name.startswith(("shared/copy/", "shared/page")):
            private_strings.append(CAPTION)
        assert find_markers(content, *private_strings) == set(), name
