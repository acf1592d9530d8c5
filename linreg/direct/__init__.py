"""Direct solvers: factor the data, estimate the error, and refine or escalate as it demands."""
