"""Other libraries' attention, run on our workloads."""
