"""Running a network: devices, precision, CUDA graphs and OpenVINO."""
