import torch

from ds_gradfix.utils.introspection import algorithm_of


def test_an_optimizer_goes_by_the_first_class_from_the_library_of_its_step():
    def subclass(name, base, module, **members):
        return type(name, (base,), {"__module__": module, **members})

    shared = subclass("Optimizer8bit", torch.optim.Optimizer, "library.base", step=lambda self: None)
    of_library = subclass("PagedAdamW", shared, "library.adamw")
    kinds = {
        of_library: "pagedadamw",
        subclass("Mine", of_library, "script"): "pagedadamw",
        subclass("Mine", torch.optim.AdamW, "script"): "adamw",
        subclass("Mine", torch.optim.AdamW, "script", step=lambda self: None): "mine",
    }
    assert {kind: algorithm_of(kind.__new__(kind)) for kind in kinds} == kinds
