"""What torch.load needs to rebuild a tensor subclass whose own library is absent."""

from typing import Any, NoReturn

from torch import Tensor


class InertWrapper(Tensor):
    """Gets the shape and the attributes of a pickled wrapper subclass. It supports no operation."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise NotImplementedError(f"{function} needs the library that defines {cls.__name__}. Import it.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)})"
