"""Finding out how well this machine trains: the doctor, and the benchmarks."""
