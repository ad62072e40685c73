"""Training the runs that a study's folder lacks, and stopping and resuming them."""
