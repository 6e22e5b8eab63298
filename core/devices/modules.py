"""Replaces a model's modules with a device's own."""

from collections.abc import Callable

from mlx import nn
from mlx.utils import tree_map


class ReplacementModule(nn.Module):
    """Takes over a module's weights, children and attributes under their own names, as models read them directly."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        dict.update(self, original)
        self.__dict__.update(vars(original))


def swap(model: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    """Replace each module, children first, and once even if it has several parents."""
    swapped: dict[int, tuple[nn.Module, nn.Module]] = {}

    def replaced(module: nn.Module) -> nn.Module:
        if id(module) not in swapped:
            swap_children(module)
            swapped[id(module)] = module, replace(module)
        return swapped[id(module)][1]

    def swap_children(parent: nn.Module) -> None:
        parent.update_modules(tree_map(replaced, parent.children(), is_leaf=nn.Module.is_module))

    swap_children(model)
