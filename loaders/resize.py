"""The reference resize, which image files and video frames share."""

import numpy as np
from PIL import Image


def resize(picture: Image.Image, size: int) -> np.ndarray:
    """An RGB picture as uint8 [size, size, 3]: bilinear, antialiased, aspect not kept."""
    return np.array(picture.resize((size, size), Image.Resampling.BILINEAR))
