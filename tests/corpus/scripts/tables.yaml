defaults:
  - _self_
  - override hydra/job_logging: none
strength: 1.0
hydra:
  output_subdir: null
  run:
    dir: cache
