"""Detectors written the slow and obvious way, to check the settings that no recording covers.

Each runs from its origin's config, and makes its tensors, under the origin's keys, on first use.
"""
