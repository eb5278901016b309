"""What `leanstep run` tells the command's processes, through their environment."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from leanstep.integrations.options import parse_options

_VARIABLE = "LEANSTEP_RUN"
_STARTUP = Path(__file__).with_name("startup")


@dataclass(frozen=True)
class Settings:
    optimizer: str | None
    """The value of --optimizer."""
    assignments: list[str]
    """The values of --set."""

    @property
    def options(self) -> dict[str, Any]:
        return parse_options(self.assignments)

    def added_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The environment, with these settings and the start-up hook."""
        # An empty entry would put the working directory on the path.
        path = filter(None, [str(_STARTUP), environment.get("PYTHONPATH")])
        return {**environment, "PYTHONPATH": os.pathsep.join(path), _VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def inherited(cls) -> "Settings":
        """The settings of the `leanstep run` that started this process."""
        if _VARIABLE not in os.environ:
            raise SystemExit(
                f"leanstep run: this process inherited PYTHONPATH but not {_VARIABLE}. Pass that variable on "
                "too, or start `leanstep run` on each machine."
            )
        return cls(**json.loads(os.environ[_VARIABLE]))
