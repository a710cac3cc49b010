"""Types for annotations. At run time they are all `Any`, so this module imports no other library."""

from typing import TYPE_CHECKING, Any

__all__ = ["Arguments", "Concatenate", "Dtype", "Module", "Node", "Optimizer", "ProcessGroup", "Tensor"]

if TYPE_CHECKING:
    from torch import Tensor
    from torch import dtype as Dtype
    from torch.autograd.graph import Node
    from torch.distributed import ProcessGroup
    from torch.nn import Module
    from torch.optim import Optimizer
    from typing_extensions import Concatenate, ParamSpec

    Arguments = ParamSpec("Arguments")
else:
    Arguments = Concatenate = Dtype = Module = Node = Optimizer = ProcessGroup = Tensor = Any
