# Gradients and optimizer state are split over the GPUs. For SFT and reward models; needs `pip install deepspeed`.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
