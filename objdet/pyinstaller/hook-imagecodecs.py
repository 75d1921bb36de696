"""imagecodecs imports each codec by name, at its first use."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("imagecodecs")
