"""Reading, checking and writing optimizer state."""

FORMAT_KEY = "leanstep_format"
"""Each parameter group carries the format's version under this key: distributed checkpoints keep only
the groups and the state."""

FORMAT = 4
"""Every earlier version is read too. docs/checkpoints.md says how they differ."""

FORM_KEY = "leanstep_form"
"""Beside it, how the state was saved: see `form.py`. A group without it is packed."""

CODE_KEY = "leanstep_code"
"""The name of the code, in a group with 4-bit state."""

WRAPPER_KEYS = "leanstep_wrapper_keys"
"""In a saved group, the keys of a wrapper that would pass for another algorithm's moments, if it has any."""
