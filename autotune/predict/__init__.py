"""Pure functions of what a dry run counted: the step time and the fit. The figures of GPUs are here too."""
