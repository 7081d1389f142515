"""The data, simulated networks and calibration behind the benchmark of the chooser."""
