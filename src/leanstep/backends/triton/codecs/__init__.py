"""The codecs in Triton, by their names.

Values are tiles of shape (blocks, BLOCK), and `slot` points to the addresses of the codes and scales. `write`
takes the values, their stream of noise and their rounded reference, and returns the values as a reference for
others. "ratio" takes its reference unrounded, and both relative writers of 8 bits also take their rounding.
"""

from leanstep.backends.triton.codecs import floats, minifloat, nibble, relative, sampled, window

FUNCTIONS = {
    "float32": (floats.read_float32, floats.write_float32),
    "bfloat16": (floats.read_bfloat16, floats.write_bfloat16),
    "core_window8": (window.read, window.write),
    "smooth_relative8": (relative.read, relative.write),
    "ratio": (relative.read, relative.write_ratio),
    "minifloat8": (minifloat.read, minifloat.write),
    "window4": (nibble.read_window, nibble.write_window),
    "relative4": (nibble.read_relative, nibble.write_relative),
    "sampled": (sampled.read, sampled.write),
}
