"""Reading and writing pictures as float32 arrays of (height, width, channels), from 0 to 1.

The channels are grey or sRGB, then any alpha, which is not premultiplied.
"""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from smalt._files import check_replaceable, replacing

Pixels = NDArray[np.float32]

_MAX_PIXELS = 1 << 27
_STRIP = 16
_WHITE_16 = 65535
_DISPLAY_GAMMA = 2.2
_SIGNED, _WHITE_IS_ZERO = 2, 0  # Values of the two TIFF tags.
_MODES_OF_SPACES = {"GRAY": "L", "RGB ": "RGB", "CMYK": "CMYK"}
# Pillow's defaults would lose more than the fit does.
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "AVIF": {"quality": 95, "subsampling": "4:4:4"},
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True},
}
# For each number of channels, those that a file may have in its place, the best first.
_SUBSTITUTES = {1: (1, 3), 2: (2, 4, 1, 3), 3: (3,), 4: (4, 3)}


@dataclass(frozen=True)
class Units:
    """The stored values that 0 and 1 stand for, in a grey picture that is not of plain bytes."""

    low: float
    high: float
    dtype: np.dtype[Any]

    @property
    def white(self) -> int:
        """What viewers take for white."""
        return 1 if self.dtype.kind == "f" else 127 if self.dtype.itemsize == 1 else _WHITE_16

    @property
    def is_displayable(self) -> bool:
        return self.low >= 0 and self.high <= self.white


def read_image(path: Path) -> tuple[Pixels, Units | None]:
    """The upright picture, with 1 to 4 channels."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as stored:
                if stored.width * stored.height > _MAX_PIXELS:
                    raise Image.DecompressionBombError
                return _decode(stored)
    except UnidentifiedImageError:
        reason = (
            "it is not a picture, or has floats in several channels or of 64 bits; "
            "give a PNG, JPEG, TIFF, WebP, BMP or GIF file"
        )
    except Image.DecompressionBombError:
        reason = f"it has more than {_MAX_PIXELS} pixels; scale it down"
    except OSError as error:
        reason = error.strerror or str(error)
    except (ValueError, SyntaxError, EOFError) as error:
        reason = str(error)
    raise ValueError(f"cannot read the image {str(path)!r}: {reason}")


def _decode(stored: Any) -> tuple[Pixels, Units | None]:
    _narrow_colour_key(stored)
    tags = dict(getattr(stored, "tag_v2", {}))
    stored.load()  # This turns a TIFF upright.
    image = stored if stored.format == "TIFF" else ImageOps.exif_transpose(stored) or stored
    is_signed = _SIGNED in tags.get(SAMPLEFORMAT, ())
    if image.mode[0] not in "IF" and not (image.mode == "L" and is_signed):
        return _from_bytes(image), None

    values = np.asarray(image)
    if tags and image.mode in ("L", "I"):  # Pillow goes by the size alone.
        values = values.view(f"{'i' if is_signed else 'u'}{values.itemsize}")
    if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO and image.mode != "L":
        values = 1 - values if image.mode == "F" else ~values
    return _from_numbers(image, values)


def _narrow_colour_key(stored: Any) -> None:
    """Pillow brings a PNG's samples to 8 bits, but not the one that stands for transparency."""
    if stored.format != "PNG" or "transparency" not in stored.info:
        return
    key, packing = stored.info["transparency"], stored.tile[0][3]
    if packing == "RGB;16B":
        stored.info["transparency"] = tuple(sample >> 8 for sample in key)
    elif packing in ("1", "L;2", "L;4"):
        largest = 2 ** int(packing[-1]) - 1
        stored.info["transparency"] = (key & largest) * (255 // largest)


def _from_bytes(image: Image.Image) -> Pixels:
    is_grey = image.mode in ("1", "L", "LA", "La")
    mode = "L" if is_grey else "RGB"
    if (
        (image.palette or image).mode[-1] in "Aa"
        or image.mode == "PA"
        or "transparency" in image.info
    ):
        mode += "A"
    levels = np.atleast_3d(np.array(image.convert(mode)))
    if is_grey:
        levels[..., 0] = _grey_curve(image.info)[levels[..., 0]]
    else:
        colours = image if image.mode == "CMYK" else Image.fromarray(levels[..., :3])
        levels[..., :3] = np.asarray(_in_srgb(colours, image.info))
    return np.asarray(levels / np.float32(255), np.float32)


def _from_numbers(image: Image.Image, values: NDArray[Any]) -> tuple[Pixels, Units]:
    """Goes by the picture's own range if the type's would clip it, or leave the fit too coarse."""
    if not np.isfinite(values).all():
        raise ValueError("it holds values that are not finite; replace them with numbers")
    key, numbers = image.info.get("transparency"), values.astype(np.float64)
    units = Units(numbers.min(), numbers.max(), values.dtype)
    if units.is_displayable:
        curve, steps = _grey_curve(image.info), np.linspace(0, units.white, 256)
        if (curve != np.arange(256)).any():
            numbers = np.interp(numbers, steps, steps[curve])
            units = Units(numbers.min(), numbers.max(), values.dtype)
        if units.high - units.low >= units.white / 4:
            units = Units(0, units.white, values.dtype)
    grey = (numbers - units.low) / (units.high - units.low or 1)
    return np.stack([grey] if key is None else [grey, values != key], -1, dtype=np.float32), units


def _grey_curve(info: dict[Any, Any]) -> NDArray[np.uint8]:
    """The sRGB level of each of 256 stored ones."""
    ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None])
    return np.asarray(_in_srgb(ramp, info).convert("L"), np.uint8).ravel()


def _in_srgb(image: Image.Image, info: dict[Any, Any]) -> Image.Image:
    """A grey, RGB or CMYK picture as viewers show it. They too ignore a profile that is unfit."""
    if info.get("icc_profile"):
        try:
            profile = ImageCms.getOpenProfile(io.BytesIO(info["icc_profile"]))
            if image.mode == "L":  # Converters leave a colour picture's profile on its grey copy.
                image = image.convert(_MODES_OF_SPACES.get(profile.profile.xcolor_space, "L"))
            srgb: Any = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError as error:
            warnings.warn(f"the picture's colour profile is ignored: {error}", stacklevel=1)
    elif info.get("gamma") and "srgb" not in info:
        curve = np.rint(255 * np.linspace(0, 1, 256) ** (1 / (info["gamma"] * _DISPLAY_GAMMA)))
        image = image.point(curve.astype(int).tolist() * len(image.getbands()))
    return image.convert("RGB")


def check_writable(path: Path, shape: tuple[int, ...]) -> None:
    """Raises what `write_image` would for pixels of this shape, before they are worked for."""
    name = _format_of(path)
    if _stored_channels(path, name, shape) % 2 > shape[2] % 2:
        kept = "partial transparency" if name == "GIF" else "transparency"
        warnings.warn(f"{name} holds no {kept}, so the picture is laid on white", stacklevel=2)
    check_destination(path)


def check_destination(path: Path) -> None:
    """Raises if no file can be saved there."""
    try:
        check_replaceable(path)
    except OSError as error:
        raise ValueError(
            f"cannot write {str(path)!r}: {error.strerror or error}; "
            "name a file that you may write, in a folder that exists"
        ) from None


def write_image(path: Path, pixels: Pixels, units: Units | None = None) -> None:
    """Keeps transparency, depth and units where the format can hold them."""
    name = _format_of(path)
    pixels = np.nan_to_num(pixels).clip(0, 1)
    if units and name == "TIFF" and pixels.shape[2] == 1:
        levels = _in_units(pixels, units)
    else:
        if units and units.is_displayable:
            pixels[..., 0] = (units.low + pixels[..., 0] * (units.high - units.low)) / units.white
        stored = _with_channels(pixels, _stored_channels(path, name, pixels.shape))
        if name == "GIF" and pixels.shape[2] in (2, 4):  # A pixel is either opaque or absent.
            stored = _with_channels(stored, 4) * (pixels[..., -1:] > 1 / 8)
        dtype = np.uint16 if units and name == "PNG" and stored.shape[2] == 1 else np.uint8
        levels = np.rint(stored * np.iinfo(dtype).max).astype(dtype)
    with replacing(path) as file:
        _save(levels, file, name)


def _format_of(path: Path) -> str:
    """Pillow's name for the format that the path's extension asks for."""
    name = Image.registered_extensions().get(path.suffix.lower())
    if name not in Image.SAVE:
        raise ValueError(f"cannot write {str(path)!r}: end its name in .png, .jpg, .tif or .webp")
    return str(name)


def _save(levels: NDArray[Any], file: Any, name: str) -> None:
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    image.save(file, name, **_SAVE_OPTIONS.get(name, {}))


def _in_units(pixels: Pixels, units: Units) -> NDArray[Any]:
    """In the nearest of the three types that Pillow writes."""
    numbers = units.low + pixels.astype(np.float64) * (units.high - units.low)
    if units.dtype.kind == "f" or units.high > np.iinfo(np.int32).max:
        return numbers.astype(np.float32)
    is_16_bit = units.is_displayable and units.dtype.itemsize == 2
    return np.rint(numbers).astype(np.uint16 if is_16_bit else np.int32)


def _with_channels(pixels: Pixels, channels: int) -> Pixels:
    """The same look with other channels. Where alpha goes, the picture is laid on white."""
    if pixels.shape[2] == channels:
        return pixels
    if pixels.shape[2] in (2, 4):
        colours, alpha = pixels[..., :-1], pixels[..., -1:]
    else:
        colours, alpha = pixels, np.ones_like(pixels[..., :1])
    colours = np.broadcast_to(colours, (*pixels.shape[:2], 3 if channels > 2 else 1))
    return np.concatenate([colours, alpha], 2) if channels in (2, 4) else 1 + alpha * (colours - 1)


def _stored_channels(path: Path, name: str, shape: tuple[int, ...]) -> int:
    """Pillow has no table of what each format holds, so a strip of each side is tried in it."""
    height, width, channels = shape
    strips = (min(height, _STRIP), width), (height, min(width, _STRIP))
    for count in _SUBSTITUTES[channels]:
        if all(_survives(name, (*size, count)) for size in strips):
            return count
    raise ValueError(
        f"cannot write {str(path)!r}: {name} cannot hold this picture of {width} x {height} "
        "pixels; end the name in .png or .tif"
    )


def _survives(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a flat, middling colour comes back from the format, within a lossy one's error."""
    levels, file = np.full(shape, 128, np.uint8), io.BytesIO()
    try:
        _save(levels, file, name)
        with Image.open(file) as image:
            found = np.asarray(image.convert("RGBA"), np.int16)
    except Exception:  # Each encoder has its own way to refuse.
        return False
    expected = np.array([128, 128, 128, 128 if shape[2] in (2, 4) else 255], np.int16)
    return found.shape[:2] == shape[:2] and bool(np.abs(found - expected).max() < 8)
