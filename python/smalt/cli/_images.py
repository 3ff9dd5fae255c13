"""Reading and writing pictures as float32 arrays of (height, width, channels), from 0 to 1."""

import io
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from smalt._files import replacing

_MAX_PIXELS = 1 << 27
_FORMATS_WITH_16_BIT_GREY = ("PNG", "TIFF")


def read_image(path: Path) -> tuple[NDArray[np.float32], bool]:
    """The upright picture, with 1 to 4 channels, and whether it had more than 8 bits."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path) as stored:
                if stored.width * stored.height > _MAX_PIXELS:
                    raise Image.DecompressionBombError
                image = ImageOps.exif_transpose(stored) or stored
                return _as_floats(image), image.mode[0] in "IF"
    except UnidentifiedImageError:
        reason = "it is not a picture; give a PNG, JPEG, TIFF, WebP, BMP or GIF file"
    except Image.DecompressionBombError:
        reason = f"it has more than {_MAX_PIXELS} pixels; scale it down"
    except OSError as error:
        reason = error.strerror or str(error)
    except (ValueError, SyntaxError, EOFError) as error:
        reason = str(error)
    raise ValueError(f"cannot read the image {str(path)!r}: {reason}")


def _as_floats(image: Image.Image) -> NDArray[np.float32]:
    if image.mode[0] in "IF":
        values = np.asarray(image).astype(np.float32)
        if not np.isfinite(values).all():
            raise ValueError("it holds values that are not finite")
        return values[..., None] / np.float32(max(65535 if image.mode != "F" else 1, values.max()))
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.mode in ("LA", "La", "PA", "RGBA", "RGBa") or "transparency" in image.info:
        mode += "A"
    return np.atleast_3d(np.asarray(image.convert(mode), np.float32)) / np.float32(255)


def output_format(path: Path) -> str:
    """Pillow's name for the format that the path's extension asks for."""
    name = Image.registered_extensions().get(path.suffix.lower())
    if name not in Image.SAVE:
        raise ValueError(f"cannot write {str(path)!r}: end its name in .png, .jpg, .tif or .webp")
    return str(name)


def write_image(path: Path, values: NDArray[np.float32], deep: bool) -> None:
    """Keeps 16-bit grey and transparency where the format can hold them."""
    name = output_format(path)
    if values.shape[2] in (2, 4) and name in ("JPEG", "BMP", "PPM"):
        values = values[..., :-1]
    dtype = np.uint16 if deep and name in _FORMATS_WITH_16_BIT_GREY else np.uint8
    levels = np.rint(np.nan_to_num(values).clip(0, 1) * np.iinfo(dtype).max).astype(dtype)
    encoded = io.BytesIO()
    Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels).save(encoded, name)
    with replacing(path) as file:
        file.write(encoded.getvalue())
