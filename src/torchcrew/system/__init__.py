"""What the operating system is asked: CPUs, memory, processes, folders and the network."""
