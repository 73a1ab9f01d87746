"""The samplers that a job can name."""

INFORMED = "informed"
SAMPLERS = (INFORMED, "tpe", "random")
