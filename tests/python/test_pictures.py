"""What `smalt fit-image` and the examples draw looks like what they were given."""

import runpy
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

import smalt
from smalt.cli import main
from smalt.cli._images import check_writable, read_image, write_image

RAMP = np.add.outer(np.linspace(0, 0.3, 12), np.linspace(0, 0.7, 20))
COLOURS = np.uint8(255 * np.stack([RAMP, 1 - RAMP, RAMP**2, 0.5 + RAMP / 2], -1))
RGB = COLOURS[..., :3]


def copied(source, name="out.png"):
    """What a perfect fit would draw."""
    write_image(source.with_name(name), *read_image(source))
    return Image.open(source.with_name(name))


def fitted(source, name="out.png", *options):
    arguments = [source, "-o", source.with_name(name), "--steps=150", "--batch=512", *options]
    assert main(["fit-image", "--device=cpu", *map(str, arguments)]) == 0
    return Image.open(source.with_name(name))


def distance(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    assert found.shape == expected.shape
    return np.abs(found - expected)


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def srgb(linear):
    return np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def profile(space, kind, connection, tags):
    """A version 2 ICC profile."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + white}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", start + len(body), 2 << 24, kind, space, connection, b"acsp"
    )
    return (header + white).ljust(128, b"\0") + table + body


def swapped_primaries():
    """sRGB, but the first channel is blue and the third is red."""
    data = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red, blue = data.index(b"rXYZ"), data.index(b"bXYZ")
    swapped = bytearray(data)
    swapped[red], swapped[blue] = data[blue], data[red]
    return bytes(swapped)


LINEAR_GREY = profile(b"GRAY", b"mntr", b"XYZ ", {b"kTRC": b"curv" + bytes(8)})


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P", "I;16"])
def test_kinds_of_picture_are_fitted(mode, tmp_path):
    colour = Image.fromarray(COLOURS)
    if mode == "I;16":
        stored = expected = Image.fromarray(np.uint16(RAMP * 65535))
    else:
        stored = colour.convert("RGB").quantize(64) if mode == "P" else colour.convert(mode)
        expected = stored.convert("RGB") if mode == "P" else stored
    stored.save(tmp_path / "in.png")
    drawn = fitted(tmp_path / "in.png", "out.png", "--save", tmp_path / "m.safetensors")
    assert distance(drawn, expected).mean() < 0.02 * np.max(expected)
    assert smalt.Model.load(tmp_path / "m.safetensors").steps == 150


@pytest.mark.parametrize("name", ["in.png", "in.tif", "in.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(orientation, name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / name, exif=exif, lossless=True)
    upright = RGB.transpose(1, 0, 2) if orientation > 4 else RGB
    flipped = [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
    drawn = ImageOps.exif_transpose(copied(tmp_path / name))
    assert not distance(drawn, np.flip(upright, flipped)).any()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied(mode, tmp_path):
    image = Image.fromarray(COLOURS).convert(mode)
    image.save(tmp_path / "in.png", icc_profile=swapped_primaries())
    expected = np.asarray(image.convert("RGBA"))[..., [2, 1, 0, 3]]
    assert distance(copied(tmp_path / "in.png").convert("RGBA"), expected).max() <= 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_grey_profile_is_applied(dtype, tmp_path):
    white, linear = np.iinfo(dtype).max, 0.1 + 0.9 * RAMP
    Image.fromarray(np.rint(linear * white).astype(dtype)).save(
        tmp_path / "in.png", icc_profile=LINEAR_GREY
    )
    assert distance(copied(tmp_path / "in.png"), srgb(linear) * white).max() < white / 128


def test_cmyk_with_and_without_a_profile(tmp_path):
    """Under this profile cyan is the only ink, and prints as a neutral grey."""
    ramp, matrix = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    corners = bytes([255, 128, 128] * 8 + [0, 128, 128] * 8)
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + 4 * ramp + corners + 3 * ramp
    inks = Image.fromarray(np.uint8([[0, 255]])).convert("L")
    image = Image.merge("CMYK", [inks, *3 * [Image.new("L", (2, 1))]])
    image.save(tmp_path / "in.tif")
    assert not distance(copied(tmp_path / "in.tif"), [[[255, 255, 255], [0, 255, 255]]]).any()
    image.save(
        tmp_path / "in.tif", icc_profile=profile(b"CMYK", b"prtr", b"Lab ", {b"A2B0": table})
    )
    assert distance(copied(tmp_path / "in.tif"), [[[255, 255, 255], [0, 0, 0]]]).max() <= 2


@pytest.mark.parametrize("unfit", [b"not a profile", LINEAR_GREY])
def test_an_unfit_profile_is_ignored_as_viewers_do(unfit, tmp_path):
    Image.fromarray(RGB).save(tmp_path / "in.png", icc_profile=unfit)
    with pytest.warns(UserWarning, match="colour profile is ignored"):
        assert not distance(copied(tmp_path / "in.png"), RGB).any()


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("f4", -900, 40),
        ("f4", 5000, 5001),
        ("f4", 0, 1e-6),
        ("f4", -3e38, 3e38),
        ("i4", -1024, 3071),
        ("i4", 0, 2**30),
        ("u2", 100, 4095),
    ],
)
def test_measurements_keep_their_units(dtype, low, high, tmp_path, capsys):
    values = (low + RAMP * (high - low)).astype(dtype)
    Image.fromarray(values).save(tmp_path / "in.tif")
    drawn = fitted(tmp_path / "in.tif", "out.tif")
    assert np.asarray(drawn).dtype == dtype
    assert distance(drawn, values).mean() < 0.02 * (high - low)
    assert f"values {values.min():.9g} and {values.max():.9g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (np.float32(RAMP / 8), RAMP / 8),
        (np.float32(50 * RAMP - 40), RAMP),
        (np.uint16(RAMP * 4095), RAMP / 16),
        (np.full((12, 20), 0.5, np.float32), 0.5 + 0 * RAMP),
    ],
)
def test_measurements_in_formats_for_display(values, shown, tmp_path):
    Image.fromarray(values).save(tmp_path / "in.tif")
    assert distance(copied(tmp_path / "in.tif"), 65535 * shown).max() < 2
    assert distance(copied(tmp_path / "in.tif", "out.bmp"), 255 * shown).max() < 0.51


@pytest.mark.parametrize(
    ("values", "white_is_zero"),
    [
        (np.int8([-100, 100]), False),
        (np.int16([-900, 5]), False),
        (np.uint32([256, 2**32 - 256]), False),
        (np.uint16([5, 60000]), True),
    ],
)
def test_tiff_sample_formats(values, white_is_zero, tmp_path):
    tags = {256: 2, 257: 1, 258: 8 * values.itemsize, 262: int(not white_is_zero), 273: 8}
    tags |= {278: 1, 279: values.nbytes, 339: 2 if values.dtype.kind == "i" else 1}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 16) + values.tobytes().ljust(8, b"\0")
    (tmp_path / "in.tif").write_bytes(header + struct.pack("<H", len(tags)) + entries + bytes(4))
    expected = 65535 - values if white_is_zero else values
    assert not distance(copied(tmp_path / "in.tif", "out.tif"), expected[None]).any()


def png_row(path, depth, kind, row, **chunks):
    """Two pixels, in forms that Pillow does not write."""
    header = struct.pack(">IIBBBBB", 2, 1, depth, kind, 0, 0, 0)
    parts = {"IHDR": header} | chunks | {"IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for name, data in parts.items():
            body = name.encode() + data
            file.write(struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body)))


@pytest.mark.parametrize(
    ("depth", "kind", "row", "key", "other"),
    [
        (1, 0, "80", "0001", 0),
        (2, 0, "60", "0001", 170),
        (4, 0, "35", "0003", 85),
        (8, 0, "3355", "0033", 85),
        (16, 0, "f3335555", "f333", 85),
        (8, 2, "010203555555", "000100020003", 85),
        (16, 2, "112233445566555555555555", "112233445566", 85),
        (8, 3, "0001", "00", 85),
    ],
)
def test_transparency_keys(depth, kind, row, key, other, tmp_path):
    palette = {"PLTE": bytes([9, 9, 9, 85, 85, 85])} if kind == 3 else {}
    png_row(
        tmp_path / "in.png", depth, kind, bytes.fromhex(row), **palette, tRNS=bytes.fromhex(key)
    )
    hidden, shown = np.asarray(copied(tmp_path / "in.png").convert("RGBA"))[0]
    assert (hidden[3], *shown) == (0, other, other, other, 255)


def test_a_pngs_gamma_is_applied(tmp_path):
    png_row(tmp_path / "in.png", 8, 0, bytes([64, 128]), gAMA=struct.pack(">I", 100_000))
    assert distance(copied(tmp_path / "in.png"), 255 * srgb(np.array([[64, 128]]) / 255)).max() < 3


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "tga", "jpg", "bmp", "ppm", "gif"])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_in_every_format(mode, suffix, tmp_path, recwarn):
    image = Image.fromarray(np.dstack([RGB, np.uint8(255 * (2 * RAMP - 0.6).clip(0, 1))]))
    image.convert(mode).save(tmp_path / "in.png")
    given, drawn = Image.open(tmp_path / "in.png"), copied(tmp_path / "in.png", f"out.{suffix}")
    check_writable(tmp_path / f"out.{suffix}", (12, 20, 2 if mode == "LA" else 4))
    is_whole = suffix in ("png", "tif", "webp", "tga")
    assert any("laid on white" in str(each.message) for each in recwarn) != is_whole
    assert distance(on_white(drawn), on_white(given)).mean() < (0.01 if is_whole else 3)
    if is_whole or suffix == "gif":
        assert drawn.convert("RGBA").getpixel((0, 0))[3] == 0


def test_the_quantizing_example(tmp_path, monkeypatch):
    Image.fromarray(COLOURS).save(tmp_path / "in.png", icc_profile=swapped_primaries())
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "out.png"), f"--image={tmp_path}/in.png"])
    example = Path(__file__).parents[2] / "examples" / "quantize_colors.py"
    runpy.run_path(str(example), run_name="__main__")
    drawn = Image.open(tmp_path / "out.png")
    assert len(drawn.getcolors()) <= 64
    assert distance(drawn, COLOURS[..., [2, 1, 0, 3]]).mean() < 2
