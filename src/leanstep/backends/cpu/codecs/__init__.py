"""The codecs as vector code, by their names."""

from leanstep.backends.cpu.codecs import base, minifloat, nibble, relative, window

EMITTERS: dict[str, type[base.CodecEmitter]] = {
    "float32": base.Float32,
    "bfloat16": base.BFloat16,
    "core_window8": window.Window,
    "smooth_relative8": relative.Relative,
    "minifloat8": minifloat.Minifloat,
    "window4": nibble.NibbleWindow,
    "relative4": nibble.NibbleRelative,
}
