"""Finds which layers a model uses, which give its output, and where its hidden states are."""

from __future__ import annotations

from typing import Any, Collection, Iterator

import torch
from torch import Tensor, nn

from .._convert.replace import candidates
from ._batches import Batch, tensors
from ._padding import Padding
from ._ranks import Ranks


class LayerRoles:
    """What the named layers of a frozen `model` did in the batches that `observe` has seen."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self.unused = list(names)  # no output depends on them
        self.final: set[str] = set()  # no other layer reads their output
        self._model, self._names = model, {model.get_submodule(name): name for name in names}
        self._called: set[nn.Module] = set()

    @torch.enable_grad()
    def observe(self, batch: Batch) -> None:
        linear = candidates(self._model, True)
        layer_inputs: list[Tensor] = []
        probes: list[tuple[str, Tensor]] = []  # zeros, whose gradients show where an output goes

        def hook(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            self._called.add(module)
            is_leaf = not any(True for _ in module.children())
            if module in linear or (is_leaf and any(p.dim() > 1 for p in module.parameters())):
                layer_inputs.extend(x.sum() for _, x in tensors((args, kwargs)) if x.requires_grad)
            if module in self._names and getattr(output, "requires_grad", False):
                probes.append((self._names[module], output.new_zeros((), requires_grad=True)))
                return output + probes[-1][1]
            return output

        for layer in self._names:
            layer.requires_grad_()
        hooked = (x for x in self._model.modules() if not isinstance(x, torch.jit.ScriptModule))
        result = batch.run(self._model, dict.fromkeys(hooked, hook))
        outputs = [(path, x) for path, x in tensors(result) if x.is_floating_point()]
        if not outputs:
            raise TypeError(
                "model must return tensors of floats to imitate, alone or in tuples, lists or "
                "dictionaries, but it returned none of one dimension or more"
            )
        torch.autograd.backward(layer_inputs, retain_graph=True)
        self.final.update(name for name, probe in probes if probe.grad is None)
        self._model.zero_grad()
        padding = Padding(self._model, batch)
        # A plain sum of normalized outputs would be constant, and have no gradient.
        sums = [padding.rows(x, path).sin().sum() for path, x in outputs if x.requires_grad]
        torch.autograd.backward(sums)
        for layer, name in self._names.items():
            gradients = [p.grad for p in layer.parameters() if p.grad is not None]
            if name in self.unused and any(gradient.any() for gradient in gradients):
                self.unused.remove(name)
        self._model.requires_grad_(False).zero_grad()

    def agree(self, ranks: Ranks) -> None:
        """Takes in what the other ranks have seen."""
        for unused, final in ranks.gather((self.unused, self.final)):
            self.unused, self.final = [x for x in self.unused if x in unused], self.final | final

    def hidden_state_modules(self, pruned: Collection[str]) -> list[str]:
        """The members of the outermost stacks around `pruned`, such as a transformer's blocks."""
        layers = {self._model.get_submodule(name) for name in pruned}

        def branches(module: nn.Module) -> list[nn.Module]:
            return [x for x in module.children() if not layers.isdisjoint(x.modules())]

        def members(stack: nn.Module) -> Iterator[nn.Module]:
            for x in branches(stack):  # one that is never called only groups its own members
                yield from [x] if x in self._called else members(x)

        def search(module: nn.Module) -> list[nn.Module]:
            if not _is_stack(module):
                return [x for branch in branches(module) for x in search(branch)]
            found = list(members(module))
            return (search(found[0]) or found) if len(found) == 1 else found  # it may be a wrapper

        found = set(search(self._model))
        return [name for name, module in self._model.named_modules() if module in found]


def _is_stack(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleDict):  # with a list inside, it is only a namespace
        return not any(isinstance(x, nn.ModuleList) for x in module.modules())
    return isinstance(module, (nn.ModuleList, nn.Sequential))
