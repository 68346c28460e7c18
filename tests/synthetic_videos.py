"""Generated video files, written with PyAV directly."""

from fractions import Fraction

import av
import cv2
import numpy as np


def make_texture(seed, width=96, height=64):
    """Return a smooth random BGR image, which survives compression."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def make_panning_frames(count, seed=0, step=4):
    """Return the frames of a camera that pans by `step` pixels per frame."""
    scene = make_texture(seed, 96 + step * count)
    return [scene[:, step * index : step * index + 96].copy() for index in range(count)]


def write_video(
    path, images, rate=10, milliseconds=None, rotation=0, hflip=False, codec='libx264', **options
):
    """Write `images` at a constant `rate`, or at the timestamps `milliseconds`. Return `path`."""
    time_base = Fraction(1, 1000 if milliseconds else rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), 'w', options=options) as container:
        stream = container.add_stream(codec, rate, time_base=time_base)
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        if rotation or hflip:
            stream.set_display_rotation(rotation, hflip=hflip)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, 'bgr24')
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
