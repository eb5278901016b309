"""The C functions behind the `signal` module, whose wrappers spend most of their time on enums."""

import signal
import sys

_module = sys.modules.get("_signal", signal)
get_handler = _module.getsignal
set_handler = _module.signal
