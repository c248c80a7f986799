"""What a device would see of a call: its memory, its reads, and whatever would wait for it."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

_GATHERS = ("index", "index_select", "gather")
_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount")


def _tensors(x):
    if isinstance(x, (tuple, list)):
        return [tensor for item in x for tensor in _tensors(item)]
    return [x] if isinstance(x, torch.Tensor) else []


def _storage(tensor):
    return StorageWeakRef(tensor.untyped_storage())


class Watch(TorchDispatchMode):
    """Follows torch's ops, on any device. It sees neither scratch inside an op nor `uploads`.

    `peak` is the most bytes alive at once, those of `operands` included. `written` counts the bytes
    of all new tensors, and `read` the elements that ops took from `cache`. `waits` names the ops
    that would make the host wait for a device.
    """

    def __init__(self, *operands, cache=None):
        super().__init__()
        self.peak, self.written, self.read, self.waits, self._alive = 0, 0, 0, [], {}
        self._cache = None if cache is None else _storage(cache)
        self._count(_tensors(operands))
        self.written = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        given, result = _tensors([args, *kwargs.values()]), func(*args, **kwargs)
        made = _tensors(result)
        if not all(x.is_cpu for x in given + made) and self._waits(name, args, given + made):
            self.waits.append(name)
        if made and not self._is_cache(made[0]) and not name.startswith("new_"):
            for x in filter(self._is_cache, given):
                self.read += (made[0] if name in _GATHERS else x).numel()
        self._count(made)
        return result

    def _is_cache(self, tensor):
        return self._cache is not None and _storage(tensor).cdata == self._cache.cdata

    @staticmethod
    def _waits(name, args, tensors):
        is_indexing = name in ("index", "index_put", "index_put_")
        if is_indexing and any(x.dtype == torch.bool for x in _tensors(args[1])):
            return True
        return name in _WAITING or any(x.is_cpu and x.dim() for x in tensors)

    def _count(self, tensors):
        self._alive = {key: x for key, x in self._alive.items() if not x[0].expired()}
        for x in tensors:
            storage, size = _storage(x), x.untyped_storage().nbytes()
            self.written += 0 if storage.cdata in self._alive else size
            self._alive[storage.cdata] = storage, size
        self.peak = max(self.peak, sum(size for _, size in self._alive.values()))
