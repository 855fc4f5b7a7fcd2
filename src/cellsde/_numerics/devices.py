"""Device selection, tensor creation, and the thread and precision settings under which torch runs."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

_THREAD_POOLS = ThreadpoolController()


class _ProcessSettings:
    """Process-wide settings. The first thread to enter applies them, and the last thread to exit restores them."""

    def __init__(self) -> None:
        self._lock, self._exit_stack = threading.Lock(), ExitStack()
        self.active_thread_ids: set[int] = set()
        self.original_thread_count = 1  #: The value of `torch.get_num_threads()` before the first thread entered.

    def __enter__(self) -> None:
        with self._lock:
            if not self.active_thread_ids:
                self.original_thread_count = torch.get_num_threads()
                self._exit_stack.enter_context(_THREAD_POOLS.select(user_api="blas").limit(limits=1))
                self._exit_stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
            self.active_thread_ids.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.active_thread_ids.remove(threading.get_ident())
            if not self.active_thread_ids:
                self._exit_stack.close()


_PROCESS_SETTINGS = _ProcessSettings()


@contextmanager
def limit_threads() -> Iterator[None]:
    """Run on the calling thread only, with torch's default dtype, device and modes. Restore the settings on exit.

    A fit consists of thousands of small operations. With several threads each of them waits for the slowest, which
    makes a fit tens of times slower on a loaded machine. One thread also makes results independent of the core count.
    """
    if threading.get_ident() in _PROCESS_SETTINGS.active_thread_ids:
        yield
        return
    is_grad_enabled = torch.is_grad_enabled()
    with ExitStack() as stack:
        stack.enter_context(_PROCESS_SETTINGS)
        torch.get_num_threads()  # A thread's first torch call initializes its limit, which would override ours.
        stack.callback(torch.set_num_threads, _PROCESS_SETTINGS.original_thread_count)
        stack.enter_context(_THREAD_POOLS.select(user_api="openmp").limit(limits=1))
        torch.set_num_threads(1)  # threadpoolctl cannot limit the MKL that is statically linked into torch.
        if torch.get_default_device().type != "cpu":  # A device context intercepts every call, so avoid it if possible.
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(is_grad_enabled))  # `inference_mode(False)` enables gradients.
        for device_type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def resolve_device(device: str, *, is_large_workload: bool) -> torch.device:
    """Return the torch device for `device`.

    `"auto"` selects a GPU only if `is_large_workload`, because kernel launches dominate the time of small batches.
    """
    if device == "auto":
        return torch.device("cuda" if is_large_workload and torch.cuda.is_available() else "cpu")
    torch_device = torch.device(device)
    if torch_device.type == "cuda" and (torch_device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"`device` is {device!r}, but torch detects {torch.cuda.device_count()} GPUs. Use 'auto' or 'cpu'."
        )
    return torch_device


def to_tensor(array: ArrayLike, device: torch.device | str) -> torch.Tensor:
    """Return a contiguous float32 copy of `array` on `device`."""
    return torch.from_numpy(np.array(array, dtype=np.float32, order="C")).to(device)


def create_torch_generator(rng: np.random.Generator, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a new torch generator on `device`, seeded from `rng`."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))
