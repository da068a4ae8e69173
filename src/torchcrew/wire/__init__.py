"""The framed channel between processes, and the keys that guard it."""
