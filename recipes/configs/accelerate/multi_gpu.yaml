# A whole copy of the model on each GPU (DDP): the fastest, when it fits.
# On a machine without GPUs, this starts CPU processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
