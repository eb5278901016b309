"""Pickles of earlier releases name this class."""


class Stepper:
    """Holds `skipped`, the counts by device."""
