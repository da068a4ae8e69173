"""A composition's loss, written as for one process."""

import torch
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from tests.differential.loaders import IGNORED
from tests.differential.networks import CLASSES, OUTPUTS


def losses_of(c, model, batch, library):
    """Each gets a backward pass of its own."""
    if c.extra != "separate_penalty":
        return [_loss_of(c, model, batch, library)]
    x = batch["x"].clone().requires_grad_()
    penalty = _gradient_penalty(logits_of(c, model, x, batch["route"]), x)
    return [_loss_of(c, model, batch, library), penalty]


def _gradient_penalty(outputs, x):
    (slopes,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
    return 0.1 * (slopes.flatten(1).norm(dim=1) - 1).square().mean()


def _loss_of(c, model, batch, library):
    x = batch["x"].requires_grad_() if c.extra == "gradient_penalty" else batch["x"]
    logits = logits_of(c, model, x, batch["route"])
    if c.call == "twice":
        logits = logits + 0.5 * logits_of(c, model, _other_view(x), batch["route"])
    loss = _main_term(c.loss, logits, batch, library)
    match c.extra:
        case "stashed":
            return loss + 0.3 * model.stashed()
        case "z_loss":
            return loss + 0.1 * logits.logsumexp(-1).square().mean()
        case "weight_penalty":
            return loss + 0.01 * sum(weight.square().sum() for weight in model.parameters())
        case "gradient_penalty":
            return loss + _gradient_penalty(logits.tanh(), x)
    return loss


def logits_of(c, model, x, route):
    output = model.predict(x, route) if c.call == "method" else model(x, route=route)
    return OUTPUTS[c.output][1](output)


def _other_view(x):
    return x.sin() if x.is_floating_point() else (x + 1) % CLASSES


def _main_term(kind, logits, batch, library):
    pooled, label, targets = logits.mean(1), batch["label"], batch["targets"]
    wanted, mask = one_hot(label, CLASSES).double(), targets != IGNORED
    match kind:
        case "mean":
            return cross_entropy(pooled, label)
        case "mse":
            return mse_loss(pooled, wanted)
        case "sum":
            return mse_loss(pooled.sigmoid(), wanted, reduction="sum")
        case "sum_by_length":
            return cross_entropy(pooled, label, reduction="sum") / len(label)
        case "root_mean_square":
            return (pooled - wanted).square().mean().sqrt()
        case "class_weights":
            return cross_entropy(pooled, label, weight=torch.linspace(0.5, 3, CLASSES))
        case "sample_weights":
            weights = 1.0 + batch["route"]
            return (cross_entropy(pooled, label, reduction="none") * weights).sum() / weights.sum()
        case "token_mean":
            return cross_entropy(logits.flatten(0, 1), targets.flatten())
        case "smoothed":
            return cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)
        case "token_sum":
            return cross_entropy(logits.mT, targets, reduction="sum") / mask.sum().clamp(min=1)
        case "masked_mean":
            errors = (logits[..., 0] - targets.clamp(min=0) / CLASSES).square()
            return (errors * mask).sum() / mask.sum().clamp(min=1)
        case "selected_mean":
            return (logits[mask] - 1).square().mean()
        case "contrastive":
            keys = library.all_gather(logits[:, 1].tanh())
            first = sum(map(len, keys[: library.rank]))
            scores = logits[:, 0].tanh() @ torch.cat(keys).T
            return cross_entropy(scores, first + torch.arange(len(scores)))
        case "contrastive_on_all":
            queries, keys = (torch.cat(library.all_gather(logits[:, i].tanh())) for i in (0, 1))
            return cross_entropy(queries @ keys.T, torch.arange(len(keys)))
    raise ValueError(kind)
