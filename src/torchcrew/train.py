"""The paths under which release 0.1.0 pickled its classes. Only unpickling imports this."""

import sys
from types import ModuleType

from torchcrew.models import batchnorm, modules, precision
from torchcrew.models.ddp import config, gradient_check, parallel
from torchcrew.models.losses import marking

_STORED: dict[str, dict[str, object]] = {
    "batchnorm": {
        "BatchNorm": batchnorm.CpuSyncBatchNorm,
        "_Peers": batchnorm.Groups,
        "_forward": batchnorm.joined_forward,
    },
    "modules": {
        "Finding": modules.Finding,
        "ModuleInfo": modules.ModuleInfo,
        "Readiness": modules.Readiness,
    },
    "precision": {"_autocast": precision.autocast_forward},
    "weighting": {
        "_unweigh_inputs": marking.before_forward,
        "_weigh_outputs": marking.after_forward,
    },
    "ddp": {},
    "ddp.choices": {"Choices": config.Choices},
    "ddp.config": {"BucketConfig": config.BucketConfig, "OverlapConfig": config.OverlapConfig},
    "ddp.consistency": {"GradientConsistency": gradient_check.GradientConsistency},
    "ddp.parallel": {"DistributedDataParallel": parallel.DistributedDataParallel},
    "ddp.reports": {"BucketInfo": config.BucketInfo, "GradientSyncStats": config.GradientSyncStats},
}

for _path, _names in _STORED.items():
    _module = sys.modules[f"{__name__}.{_path}"] = ModuleType(f"{__name__}.{_path}")
    vars(_module).update(_names)
