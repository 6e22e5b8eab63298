"""Replaces a model's modules with versions written for a device."""

from collections.abc import Callable

from mlx import nn
from mlx.utils import tree_map


class ReplacementModule(nn.Module):
    """A module that keeps the original's weights, children and attributes, since models read those by name."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        dict.update(self, original)
        self.__dict__.update(vars(original))


def swap(model: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    """Replace each module with `replace(module)`, children first. A module with several parents is replaced once."""
    swapped: dict[int, tuple[nn.Module, nn.Module]] = {}

    def replaced(module: nn.Module) -> nn.Module:
        if id(module) not in swapped:
            swap_children(module)
            swapped[id(module)] = module, replace(module)
        return swapped[id(module)][1]

    def swap_children(parent: nn.Module) -> None:
        parent.update_modules(tree_map(replaced, parent.children(), is_leaf=nn.Module.is_module))

    swap_children(model)
    # The two functions refer to each other, and would keep every weight alive until the garbage collector ran.
    swapped.clear()
