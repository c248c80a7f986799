"""Makes a first call of everything in a fresh process. `test_fork.py` runs it.

It prints, as JSON, each import during which another thread's `fork` would not have waited.
"""

import importlib.util
import json
import pickle
import sys
import threading
import warnings

import numpy as np
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._utils import optional


class Watcher:
    """Sees every import that has to look for its module, and finds none itself."""

    def __init__(self):
        self.call, self.unguarded = None, {}

    def find_spec(self, name, path=None, target=None):
        other = threading.Thread(target=self.try_the_lock, args=(name,))
        other.start()
        other.join()

    def try_the_lock(self, name):
        lock = optional.may_import()
        if lock.acquire(blocking=False):
            lock.release()
            self.unguarded.setdefault(self.call, name)


def layouts():
    for pattern in [
        P.causal() & P.sliding_window(70),
        P.bigbird(300, 8),
        P.neighborhood_3d(3, 10, 10, 3),
        P.from_function(lambda i, j: i < j),
    ]:
        layout = ps.Layout.from_pattern(pattern, (301, 301), 8)
    pickle.loads(pickle.dumps(layout.T))
    ps.Layout.from_dense_mask(np.ones((5, 5)), 2)
    ps.Layout.from_block_mask(np.eye(2), 2, ps.SubBlockMask.ZERO_UPPER_TRIANGLE)
    ps.Layout.from_pattern(P.band(1, 1), (2**15, 2**15), 1)  # large enough to be estimated
    return repr(layout), layout.draw(), layout._repr_svg_(), hash(layout)


def matrix():
    values = torch.ones(2, requires_grad=True)
    return ps.BlockSparseTensor.from_coo([0, 3], [1, 2], values, (4, 4), 2)


def products():
    x = torch.ones(2, 4, 4, requires_grad=True)
    scores = ps.masked_matmul(x, x, matrix().layout)
    (x @ ((scores + scores) * 2).softmax().mT @ matrix().to_dense()).sum().backward()
    ps.band_part(x, 1, 1).sum().backward()


def attention():
    x = torch.ones(1, 2, 9, 4, requires_grad=True)
    options = {"key_mask": torch.ones(1, 9) > 0, "segment_ids": torch.ones(1, 9).long()}
    for bias in (None, torch.ones(9, 9), torch.ones(9, 9, requires_grad=True)):
        ps.attention(x, x, x, P.causal(), bias=bias, dropout_p=0.1, **options).sum().backward()
    options.update(softcap=2, relative_bias=torch.ones(1, 3), sinks=torch.ones(2), return_lse=True)
    for select in (None, ps.TopK(8, (1, 2), 1, 1)):
        results = ps.attention(
            x, x, x, P.causal(), q_offset=torch.tensor([1]), select=select, **options
        )
        ps.merge_attention(*zip(results, results))[0].sum().backward()


def on_portable():
    with ps.use_backend("portable"):
        products()
        attention()


def layers():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    ps.sparsify(model, block=2, density=0.5)
    model(torch.ones(3, 8)).sum().backward()
    ps.pruning.prune(model, None, 0.25)
    ps.load_sparse(torch.nn.Sequential(torch.nn.Linear(8, 8)), model.state_dict())
    ps.densify(model)


def element_level():
    sparse = ps.SparseCS(torch.eye(4))
    sparse.softmax().transpose().spmm(torch.ones(1, 4, 2))
    values, rows, offsets, cols = ps.csr.dense_to_csr(torch.eye(4))
    ps.csr.transpose(4, 4, rows, values, offsets, cols)


def torch_sparse():
    for format in ("coo", "csr", "bsr", "block_coo"):
        ps.interop.from_torch(ps.interop.to_torch(matrix(), format))


def files():
    for name in ("a.smtx.gz", "a.mtx", "a.mtx.bz2", "a.mtx.xz", "a.npz"):
        ps.io.save(name, matrix())
        ps.io.load(name)
    for format in ("csr", "bsr"):
        ps.interop.from_scipy(ps.interop.to_scipy(matrix(), format))


def flex():
    ps.interop.from_flex(ps.interop.to_flex(matrix().layout, block=4))


def plot():
    matrix().layout.plot()


calls = [layouts, products, attention, on_portable, layers, element_level, torch_sparse]
calls += [files] if importlib.util.find_spec("scipy") else []
calls += [plot] if importlib.util.find_spec("matplotlib") else []
calls += [flex] if torch.__version__ >= "2.6" else []  # last, since it imports most of torch
warnings.simplefilter("ignore")
watcher = Watcher()
sys.meta_path.insert(0, watcher)
for call in calls:
    watcher.call = call.__name__
    call()
sys.meta_path.remove(watcher)
print(json.dumps(watcher.unguarded))
