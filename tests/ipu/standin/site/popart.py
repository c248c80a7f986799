"""optimum-graphcore imports this, and reads it only to make options for hardware."""
