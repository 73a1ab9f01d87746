"""The packages with fast kernels for linear attention and Mamba layers, and those kernels that dry runs model."""

FLA, CAUSAL_CONV1D, MAMBA_SSM = "flash-linear-attention", "causal-conv1d", "mamba-ssm"  # as pip names them
PACKAGES = [FLA, CAUSAL_CONV1D, MAMBA_SSM]
IMPORT_NAMES = {FLA: "fla", CAUSAL_CONV1D: "causal_conv1d", MAMBA_SSM: "mamba_ssm"}

PACKAGE_OF_KERNEL = {
    "chunk_gated_delta_rule": FLA,
    "chunk_kda": FLA,
    "FusedRMSNormGated": FLA,
    "causal_conv1d_fn": CAUSAL_CONV1D,
    "selective_scan_fn": MAMBA_SSM,
    "mamba_inner_fn": MAMBA_SSM,
    "mamba_chunk_scan_combined": MAMBA_SSM,
    "mamba_split_conv1d_scan_combined": MAMBA_SSM,
}
