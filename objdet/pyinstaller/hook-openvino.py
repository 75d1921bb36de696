"""OpenVINO opens its CPU plugin and its model reader by name, so PyInstaller misses them."""

from PyInstaller.utils.hooks import collect_dynamic_libs

binaries = collect_dynamic_libs("openvino", search_patterns=["*.dll", "*.dylib", "lib*.so*"])
