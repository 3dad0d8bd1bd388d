"""Hardware: devices, distributed processes and memory."""
