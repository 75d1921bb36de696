"""Where the checkout and the files that earlier releases wrote lie."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests" / "samples"
