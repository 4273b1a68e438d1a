import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

GROWTH = """
import psutil, torch
from cloneward.data.images import Images
images = Images(torch.zeros(1, 3, 224, 224, dtype=torch.uint8).expand(4000, -1, -1, -1))
before = psutil.Process().memory_info().rss
kept = [((batch - 0.5) / 0.2).mean((2, 3)) for batch in images.batches()]
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The fault is glibc's.")
def test_a_loop_over_photos_does_not_grow_with_their_number():
    growth = int(subprocess.run([sys.executable, "-c", GROWTH], capture_output=True, check=True).stdout)
    assert growth < 300e6  # left to itself, glibc keeps 1.8 GB
