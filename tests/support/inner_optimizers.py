"""Makes the optimizers that tests hand to DeepSpeed."""


def torch_optimizer(name, **options):
    def make(params):
        import torch

        return getattr(torch.optim, name)(params, lr=0.01, **options)

    return make


def fused_adam_over_a_python_kernel(params):
    """This is DeepSpeed's own class, with its own way of counting steps. Only the CUDA kernel is replaced."""
    from types import SimpleNamespace

    from deepspeed.ops.adam import fused_adam

    def kernel(chunk, flag, lists, rate, beta1, beta2, eps, step, *modes):
        for gradient, weight, mean, square in zip(*lists):
            mean.lerp_(gradient, 1 - beta1), square.lerp_(gradient**2, 1 - beta2)
            weight.data -= rate * mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)

    fused_adam.FusedAdamBuilder = lambda: SimpleNamespace(load=lambda: SimpleNamespace(multi_tensor_adam=kernel))
    return fused_adam.FusedAdam(params, lr=0.01)
