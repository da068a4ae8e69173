"""What a seed composes: a model, a loss, a loader, an optimizer, events, and where they run."""

import math
import random
from dataclasses import dataclass, fields, replace
from typing import NamedTuple


class Leg(NamedTuple):
    """A launch. It restores what the one before has saved, and saves and stops after `until`."""

    ranks: int
    strategy: str
    until: int | None = None  # A number of batches.


@dataclass(frozen=True)
class Composition:
    """One training script. Each default is the plainest choice."""

    seed: int
    legs: tuple[Leg, ...] = (Leg(2, "ddp"),)
    events: tuple[tuple[int, str], ...] = ()  # Each follows the batch of that number.

    inputs: str = "features"
    blocks: str = "mlp"
    branch: str = "none"
    output: str = "tensor"
    frozen: str = "none"
    checkpointing: str = "none"
    call: str = "forward"

    loss: str = "mean"
    extra: str = "none"

    order: str = "sequential"
    batch: int = 1  # The global batch, in units that every leg's ranks can divide.
    full_steps: int = 2  # Of a pass.
    rest: int = 0  # The samples of a last, smaller step.
    drop_last: bool = False
    ragged: bool = False
    ahead: str = "none"

    optimizer: str = "sgd"
    groups: str = "one"
    scheduler: str = "none"
    clipping: str = "none"
    accumulation: int = 1
    no_sync: bool = False
    set_to_none: bool = True
    ema: str = "none"

    @property
    def global_batch(self):
        return self.batch * math.lcm(*(leg.ranks for leg in self.legs))

    @property
    def samples(self):
        return self.full_steps * self.global_batch + self.rest % self.global_batch or 1

    @property
    def passes(self):
        return 2 if self.full_steps else 3

    def choices(self):
        """Those that are not the plainest."""
        chosen = ((field, getattr(self, field.name)) for field in fields(self)[1:])
        return {field.name: value for field, value in chosen if value != field.default}

    def __str__(self):
        return ", ".join(f"{name}={value}" for name, value in self.choices().items())


# A choice that is listed twice is twice as likely.
CHOICES = {
    "inputs": ["features", "features", "tokens", "tied"],
    "blocks": ["mlp", "batchnorm", "transformer"],
    "branch": ["none", "none", "none", "unused", "unused_output", "experts", "rare"],
    "output": ["tensor", "tuple", "dict", "dataclass", "object"],
    "frozen": ["none", "none", "none", "stem", "block", "head"],
    "checkpointing": ["none", "none", "none", "each_block", "all_blocks", "reentrant"],
    "call": ["forward", "forward", "forward", "twice", "method"],
    "loss": [
        *("mean", "mse", "sum", "sum_by_length", "root_mean_square", "token_mean", "token_sum"),
        *("class_weights", "smoothed", "masked_mean", "selected_mean", "sample_weights"),
        *("contrastive", "contrastive_on_all"),
    ],
    "extra": [
        *("none", "none", "none", "none", "stashed", "z_loss"),
        *("weight_penalty", "gradient_penalty", "separate_penalty"),
    ],
    "order": [
        *("sequential", "shuffle", "shuffle", "weighted", "sampler", "batch_sampler"),
        *("stream", "split_stream"),
    ],
    "batch": [1, 2, 3],
    "full_steps": [0, 1, 1, 1, 2, 2, 3],
    "rest": [0, 0, 1, 2, 3, 5, 7],
    "drop_last": [False, False, False, True],
    "ragged": [False, True],
    "ahead": ["none", "none", "none", "one", "three", "copies"],
    "optimizer": ["sgd", "momentum", "adamw", "rmsprop"],
    "groups": ["one", "by_shape", "trainable"],
    "scheduler": ["none", "none", "each_step", "each_pass"],
    "clipping": ["none", "none", "norm", "torch_norm", "value"],
    "accumulation": [1, 1, 2, 3],
    "no_sync": [False, True],
    "set_to_none": [True, True, False],
    "ema": ["none", "none", "none", "copy", "averaged_model"],
}
STRATEGIES = [
    *("ddp", "ddp", "ddp_by_group", "ddp_by_group", "ddp_small_buckets", "ddp_bucket_views"),
    *("fsdp", "fsdp", "fsdp_by_layer", "fsdp_kept_gathered", "hsdp", "hsdp"),
]
EVENTS = ["evaluate", "evaluate", "freeze", "unfreeze", "copy", "reload", "save"]
_DERIVATIVES = ("gradient_penalty", "separate_penalty")
_TOKEN_LOSSES = ("token_mean", "token_sum", "smoothed", "masked_mean", "selected_mean")


def compose(seed):
    draw = random.Random(seed)
    chosen = Composition(seed, **{name: draw.choice(each) for name, each in CHOICES.items()})
    batches = range(1, max(chosen.full_steps + (chosen.rest > 0), 1) * chosen.passes + 1)
    events = [(draw.choice(batches), draw.choice(EVENTS)) for _ in range(draw.randrange(4))]
    legs = []
    for until in [*sorted(draw.sample(batches, draw.choice([0, 0, 0, 1, 1, 2]))), None]:
        leg = Leg(draw.choice([1, 2, 2, 2, 3, 3, 4]), draw.choice(STRATEGIES), until)
        legs.append(legs[-1]._replace(until=until) if legs and draw.random() < 0.3 else leg)
    return reconciled(replace(chosen, legs=tuple(legs), events=tuple(sorted(events))))


def reconciled(c):
    """Without what one process could not run either, or what the manual says is refused."""
    if c.order in ("batch_sampler", "split_stream"):  # Their steps depend on the world size.
        c = replace(c, legs=tuple(leg._replace(ranks=c.legs[0].ranks) for leg in c.legs))
    if c.loss.startswith("contrastive") and _may_pad(c):
        order = "sampler" if c.order == "batch_sampler" else c.order
        c = replace(c, order=order, drop_last=True, full_steps=c.full_steps or 1)
    if not c.full_steps or c.order == "batch_sampler":
        c = replace(c, drop_last=False)
    if c.extra in _DERIVATIVES:
        c = replace(c, inputs="features")
    if c.checkpointing == "reentrant" and c.extra in (*_DERIVATIVES, "stashed"):
        c = replace(c, checkpointing="each_block")
    has_two_gradients = c.call == "twice" or c.extra == "weight_penalty"
    is_strict_ddp = c.branch == "none" and any("ddp" in leg.strategy for leg in c.legs)
    if c.checkpointing == "reentrant" and has_two_gradients and is_strict_ddp:
        c = replace(c, checkpointing="each_block")
    skips_shards = c.branch in ("experts", "rare") and any("sdp" in leg.strategy for leg in c.legs)
    if skips_shards and c.extra == "separate_penalty":  # That loss depends on none of the outputs.
        c = replace(c, call="forward" if c.call == "method" else c.call)
    # Anything else would count the padding, which depends on the batch.
    if c.loss not in _TOKEN_LOSSES or c.blocks == "batchnorm" or c.extra != "none":
        c = replace(c, ragged=False)
    if c.branch in ("experts", "rare"):
        c = replace(c, ragged=False)
    if c.accumulation == 1:
        c = replace(c, no_sync=False)
    return c


def _may_pad(c):
    """Whether a rank may be left without a sample of its own."""
    rest, ranks = c.samples % c.global_batch, max(leg.ranks for leg in c.legs)
    return c.order == "batch_sampler" or 0 < rest < (
        c.global_batch if c.order == "stream" else ranks
    )


def simpler(c):
    """Compositions with one thing less."""
    found = [replace(c, **{name: getattr(Composition, name)}) for name in c.choices()]
    found += [replace(c, events=tuple(e for e in c.events if e != event)) for event in c.events]
    for place, leg in enumerate(c.legs):
        before, after = c.legs[:place], c.legs[place + 1 :]
        changed = [(leg._replace(strategy="ddp"),), (leg._replace(ranks=2),), ()]
        found += [replace(c, legs=before + each + after) for each in changed if each or after]
        found.append(replace(c, legs=(*before, leg._replace(until=None))))
    return [each for each in dict.fromkeys(map(reconciled, found)) if each != c]
