"""Sites, batch scripts and Slurm."""
