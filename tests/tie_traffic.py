"""Made-up traffic through `Evidence`: every image is a tie between the classes cat and dog."""

import numpy as np
from PIL import Image

from cloneward_runtime.outputs import Outputs
from cloneward_runtime.ties import Evidence, TieBreaks

NAMES = ("cat", "dog", "eel")
TIES = TieBreaks(b"the key", width=0.5, share=0.05, drop=0.3, release="first")
TIED = [0.5, 0.45, 0.05]


def photos(count, seed=0, side=48):
    """Smooth random images, as a photo is at low frequencies."""
    coarse = np.random.default_rng(seed).integers(30, 220, (count, 12, 12, 3), np.uint8)
    smooth = [Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC) for image in coarse]
    return np.stack(smooth).transpose(0, 3, 1, 2)


def send(state, pixels, client="ann", ties=TIES, answer=TIED, names=NAMES, **limits):
    """Return the class that each image is served."""
    outputs = Outputs.of(np.tile(np.float32(answer), (len(pixels), 1)))
    evidence = Evidence(state, ties, names, **limits)
    with state.transaction([client]):
        replies = evidence.break_ties(client, pixels, outputs, np.zeros(len(pixels), bool))
    return [names[top] for top in replies.argmax(1)]
