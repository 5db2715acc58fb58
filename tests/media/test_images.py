"""Reading images and masks in the formats that cameras and editors write."""

import io
import itertools
import random
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from pillow_heif import register_heif_opener

from kgen.errors import InputError
from kgen.media.images import flatten_alpha, read_image, read_mask
from tests.support import get_max_pixel_difference

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED_CHANNEL_PROFILE = (
    SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
)
register_heif_opener()


def get_mean_error(path, expected):
    return np.abs(np.asarray(read_image(Path(path)), int) - np.asarray(expected)).mean()


def save_rotated(image, path, image_format, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = image.transpose(Image.Transpose.ROTATE_90)
    rotated.save(path, image_format, exif=exif.tobytes(), quality=100, **options)


@pytest.mark.parametrize("kind", ["JPEG", "HEIF", "WEBP", "AVIF", "PNG"])
def test_exif_orientation_and_icc_profile_are_applied(photo, kind):
    save_rotated(
        Image.merge("RGB", photo.split()[::-1]), "IMG_1", kind, icc_profile=SWAPPED_CHANNEL_PROFILE
    )
    assert get_mean_error("IMG_1", photo) < (0.1 if kind == "PNG" else 3)


def test_output_is_upright_tagged_and_omits_source_metadata(kgen, photo):
    save_rotated(photo, "phone.jpg", "JPEG")
    save_rotated(Image.linear_gradient("L").resize(photo.size), "mask.jpg", "JPEG")
    command = "inpaint phone.jpg lake --mask mask.jpg --strength 0 -o"
    for name in ("a.png", "a.jpg", "a.webp"):
        result = Image.open(kgen(command, name).out.strip())
        exif = result.getexif()
        assert result.size == photo.size and ExifTags.Base.Orientation not in exif
        assert "srgb" in result.info or exif.get_ifd(ExifTags.IFD.Exif)[0xA001] == 1


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("CMYK", "TIFF"), ("RGB", "BMP")])
@pytest.mark.parametrize("name", ["фото.jpg", "תמונה", "~写真.png"])
def test_modes_wrong_extensions_and_names(photo, mode, kind, name):
    photo.convert(mode).save(name, kind)
    assert get_max_pixel_difference(read_image(Path(name)), photo) == 0


def test_a_cmyk_jpeg(photo):
    photo.convert("CMYK").save("print.jpg", quality=100)
    assert get_mean_error("print.jpg", photo) < 1


def test_a_cmyk_profile_is_applied():
    """The test profile maps cyan to black, so the result shows whether it was applied."""
    corners = itertools.product((0, 1), repeat=4)
    lab = bytes(
        n for cyan, *_, black in corners for n in (255 * (not cyan and not black), 128, 128)
    )
    identity, ramp = struct.pack(">9i", *(np.eye(3, dtype=int).flatten() << 16)), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + 4 * ramp + lab + 3 * ramp
    tags = struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    inked = Image.new("CMYK", (32, 16))
    inked.paste((255, 0, 0, 0), (0, 0, 16, 16))
    inked.save("print.jpg", icc_profile=header + tags + table, quality=100)
    assert (
        get_max_pixel_difference(
            np.asarray(read_image(Path("print.jpg")))[0, ::31], [[0] * 3, [255] * 3]
        )
        <= 2
    )


@pytest.mark.parametrize("mode", ["1", "P", "L"])
def test_low_color_count_images(photo, mode):
    photo.convert(mode).save("a.png")
    assert (
        get_max_pixel_difference(read_image(Path("a.png")), photo.convert(mode).convert("RGB")) == 0
    )


@pytest.mark.parametrize(("mode", "kind"), [("L", "PNG"), ("CMYK", "TIFF")])
def test_a_profile_left_over_from_another_mode_is_ignored(photo, mode, kind):
    photo.convert(mode).save("a", kind, icc_profile=SRGB)
    assert get_max_pixel_difference(read_image(Path("a")), photo.convert(mode).convert("RGB")) == 0


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("LA", "PNG"), ("P", "PNG"), *(("RGBA", k) for k in ("GIF", "WEBP", "AVIF", "HEIF"))],
)
def test_alpha_is_preserved_and_model_input_is_flattened(photo, mode, kind):
    rgba_image = photo.convert("RGBA")
    rgba_image.paste((0, 0, 0, 0), (0, 0, 64, 64))
    rgba_image.convert(mode).save("a", kind, quality=100)
    source_image = read_image(Path("a"))
    assert get_max_pixel_difference(source_image.getchannel("A"), rgba_image.getchannel("A")) <= 1
    assert flatten_alpha(source_image).getpixel((9, 9)) == (255, 255, 255)


@pytest.mark.filterwarnings("error")
def test_corrupt_exif_emits_no_warning(photo):
    photo.save("a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12\x01", quality=100)
    assert get_mean_error("a.jpg", photo) < 3


def test_16_bit_color(photo):
    cv2.imwrite("deep.png", np.asarray(photo, np.uint16)[..., ::-1] * 257)
    assert get_max_pixel_difference(read_image(Path("deep.png")), photo) == 0


def test_16_bit_grayscale():
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save("deep.png")
    assert read_image(Path("deep.png")).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize(
    "form", ["1", "L", "P", "RGB", "LA", "I;16", "jpeg", "white layer", "black layer"]
)
def test_masks(form):
    mask = Image.new("L", (64, 64))
    mask.paste(255, (11, 13, 37, 41))
    if form.endswith("layer"):
        saved = Image.merge("LA", [Image.new("L", mask.size, 255 * (form == "white layer")), mask])
    else:
        saved = (
            Image.fromarray(np.asarray(mask, np.uint16) * 257)
            if form == "I;16"
            else mask.convert(form.replace("jpeg", "L"))
        )
    saved.save("mask", "JPEG" if form == "jpeg" else "PNG", quality=95)
    if form == "black layer":  # Tools disagree on whether opaque pixels are masked.
        with pytest.raises(InputError, match="white on black"):
            read_mask(Path("mask"))
    else:
        assert get_max_pixel_difference(read_mask(Path("mask")), mask) == 0


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "HEIF"])
def test_masks_in_lossy_formats(kind):
    mask = Image.new("L", (64, 64))
    mask.paste(255, (11, 13, 37, 41))
    save_rotated(mask.convert("RGB"), "mask", kind)
    assert get_max_pixel_difference(read_mask(Path("mask")), mask) == 0


def test_multicolor_mask_is_rejected(photo):
    Image.new("RGB", (8, 8), "red").save("red.png")
    for name in ("red.png", "photo.png"):
        with pytest.raises(InputError, match="is in color"):
            read_mask(Path(name))


def test_large_mask_emits_a_warning(kgen, photo):
    mask = Image.new("L", photo.size)
    mask.paste(255, (0, 0, 96, 64))
    mask.save("mask.png")
    command = "inpaint photo.png lake --mask mask.png --dry-run"
    assert "75% of the image" in kgen(command).err
    assert "is masked" not in kgen(command, "--invert-mask").err


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "HEIF", "WEBP", "AVIF", "TIFF", "GIF"])
@pytest.mark.parametrize("share", [0, 0.02, 0.6])
def test_truncated_image(photo, kind, share):
    photo.save("a", kind)
    content = Path("a").read_bytes()
    Path("a").write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=r"not a supported image|damaged|cannot read"):
        read_image(Path("a"))


def draw_stroke(color, background="black", mode="RGB"):
    image = Image.new(mode, (64, 64), background)
    image.paste(color, (11, 13, 37, 41))
    return image


@pytest.mark.parametrize(
    ("color", "form"),
    [
        *itertools.product(
            ["red", "maroon", "lime", "blue", "yellow", "pink"], ["RGB", "P", "JPEG"]
        ),
        ("#000030", "RGB"),
    ],
)
def test_single_color_mask_is_accepted(color, form):
    mask = draw_stroke(color)
    (mask.quantize() if form == "P" else mask).save("mask", "JPEG" if form == "JPEG" else "PNG")
    read, expected = np.asarray(read_mask(Path("mask"))), np.asarray(draw_stroke("white", mode="L"))
    if form == "JPEG":
        assert np.abs(read - expected.astype(int)).mean() < 8 and read[20:34, 18:30].min() > 235
    else:
        assert get_max_pixel_difference(read, expected) == 0


def test_mask_preserves_soft_edges_and_gray_levels():
    soft = draw_stroke("white", mode="L")
    soft.paste(100, (37, 13, 40, 41))
    Image.merge("RGB", [soft, *Image.new("LA", soft.size).split()]).save("red.png")
    assert get_max_pixel_difference(read_mask(Path("red.png")), soft) == 0
    draw_stroke(128, mode="L").save("grey.png")
    assert read_mask(Path("grey.png")).getextrema() == (0, 128)


def test_labels_of_0_and_1_are_a_mask():
    draw_stroke(1, mode="L").save("labels.png")
    assert (
        get_max_pixel_difference(read_mask(Path("labels.png")), draw_stroke("white", mode="L")) == 0
    )


@pytest.mark.parametrize(
    ("first", "second", "ground"),
    [
        ("red", "blue", "black"),
        ("red", "white", "black"),
        ("white", "red", "black"),
        ("red", "red", "white"),
    ],
)
def test_two_color_mask_is_rejected(first, second, ground):
    mask = draw_stroke(first, ground)
    mask.paste(second, (50, 50, 53, 53))
    mask.save("mask.png")
    with pytest.raises(InputError, match="is in color"):
        read_mask(Path("mask.png"))


@pytest.mark.parametrize("color", [(0, 0, 0, 100), (0, 0, 0, 3), (255, 0, 0, 100)])
def test_low_alpha_mask_is_ambiguous(color):
    draw_stroke(color, (0, 0, 0, 0), "RGBA").save("mask.png")
    with pytest.raises(InputError, match="ambiguous"):
        read_mask(Path("mask.png"))


@pytest.mark.parametrize("after_pixels", [False, True])
def test_png_text_size_limit(photo, after_pixels):
    photo.save("a.png")
    plain = Path("a.png").read_bytes()
    position = -12 if after_pixels else 33
    for megabytes in (2, 65):
        chunk = io.BytesIO()
        text = zlib.compress(b"x" * megabytes * 10**6, 1)
        PngImagePlugin.putchunk(chunk, b"zTXt", b"workflow\0\0" + text)
        Path(f"{megabytes}.png").write_bytes(plain[:position] + chunk.getvalue() + plain[position:])
    assert get_max_pixel_difference(read_image(Path("2.png")), photo) == 0
    with pytest.raises(InputError, match="past the limit of 64 MB"):
        read_image(Path("65.png"))


def encode_image(image, image_format, **options):
    image.save(content := io.BytesIO(), image_format, **options)
    return content.getvalue()


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "TIFF"])
def test_frames_and_pages_are_not_dropped_silently(photo, kind):
    photo.save("a", kind, save_all=True, append_images=[photo.rotate(180)])
    with pytest.raises(InputError, match="more than one image"):
        read_image(Path("a"))


@pytest.mark.parametrize(
    "kinds", ["PNG PNG", "JPEG JPEG", "JPEG PNG", "WEBP WEBP", "BMP BMP", "PPM PPM"]
)
def test_concatenated_images_are_rejected(kgen, photo, monkeypatch, kinds):
    first, second = (encode_image(photo, image_format) for image_format in kinds.split())
    Path("a").write_bytes(first + second)
    for command in ("img2img - lake --dry-run", "info -", "img2img a lake --dry-run"):
        with Path("a").open() as piped:
            monkeypatch.setattr("sys.stdin", piped)
            assert "more than one image" in kgen(command, code=2).err
    Path("a").write_bytes(first + b"\n a camera's own trailer")
    assert read_image(Path("a")).size == photo.size


@pytest.mark.parametrize("kind", ["GIF", "TIFF"])
def test_corrupt_later_frame_raises_input_error(kind):
    small, draw, rejected_count = Image.linear_gradient("L").resize((16, 16)), random.Random(0), 0
    full_content = encode_image(small, kind, save_all=True, append_images=[small.rotate(90)])
    for _ in range(100):
        Path("a").write_bytes(full_content[: draw.randrange(len(full_content))])
        try:
            read_image(Path("a"))
        except InputError:
            rejected_count += 1
    assert rejected_count > 90


def test_previews_and_gain_maps_are_ignored(photo):
    photo.copy().save("phone", "MPO", save_all=True, append_images=[photo.reduce(4)], quality=100)
    small = photo.reduce(4)
    small.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    photo.save("scan", "TIFF", save_all=True, append_images=[small])
    assert get_mean_error("phone", photo) < 3 and get_mean_error("scan", photo) == 0
