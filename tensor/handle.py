"""The handle that an asynchronous reshard returns."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class ReshardHandle(Generic[T]):
    """A reshard whose messages are still on their way. Its result gets the grad mode in which it was started."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def wait(self) -> T:
        """Wait for the result, and return it. Ranks may wait at different points, and more than once."""
        if self._finish:
            with torch.inference_mode(self._modes[0]), torch.set_grad_enabled(self._modes[1]):
                self._result = self._finish()
            self._finish = None
        return self._result
