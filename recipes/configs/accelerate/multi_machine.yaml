# DDP over several machines. On each, add --machine_rank and --main_process_ip, the address of machine 0.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2  # on all machines together
main_process_port: 29500
rdzv_backend: static
same_network: true
