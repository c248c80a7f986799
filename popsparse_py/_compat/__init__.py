"""Every private torch name that the package uses, and every difference between versions."""
