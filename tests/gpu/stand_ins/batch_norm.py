"""The operators of torch's SyncBatchNorm, for which the CPU has no kernels."""

import torch


def _other_axes(x):
    return [0, *range(2, x.dim())]


def _by_channel(values, x, default=1):
    return default if values is None else values.view(-1, *[1] * (x.dim() - 2))


def stats(x, eps):
    variance, mean = torch.var_mean(x, _other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total, counts = counts.sum(), counts.view(-1, 1)
    mean = (means * counts).sum(0) / total
    variance = ((inverse_stds**-2 - eps + (means - mean) ** 2) * counts).sum(0) / total
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def forward(x, weight, bias, mean, inverse_std, eps):
    normalized = (x - _by_channel(mean, x)) * _by_channel(inverse_std, x)
    return normalized * _by_channel(weight, x) + _by_channel(bias, x, default=0)


def backward_sums(grad, x, mean, inverse_std, *_):
    grad_sum = grad.sum(_other_axes(x))
    product_sum = (grad * (x - _by_channel(mean, x))).sum(_other_axes(x))
    return grad_sum, product_sum, product_sum * inverse_std, grad_sum


def backward(grad, x, mean, inverse_std, weight, grad_sum, product_sum, counts):
    total = counts.sum()
    slope = _by_channel(inverse_std**2 * product_sum / total, x)
    centered = grad - _by_channel(grad_sum / total, x) - (x - _by_channel(mean, x)) * slope
    return centered * _by_channel(inverse_std, x) * _by_channel(weight, x)


OPERATORS = {
    "batch_norm_stats": stats,
    "batch_norm_gather_stats_with_counts": gather_stats,
    "batch_norm_elemt": forward,
    "batch_norm_backward_reduce": backward_sums,
    "batch_norm_backward_elemt": backward,
}
