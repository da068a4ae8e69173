"""Metrics: logging on each rank, merging, the stored format, trackers and reports.

Reading and drawing a run load no torch.
"""
