# What benchmarks/simulated.py charges on its virtual clock. No GPU has measured any of this. Times are in seconds.
all:
  preparation: 30  # Ray, the probes, and a look at the GPUs. DeepSpeed's ops are taken to be built.
  measuring_rates: 20  # one short launch, which release 0.1.0 does not make
  own_loop_start: 35  # from a launch to its first step, with cold interpreters
  first_update: 1.5  # times as long as the others
  saving: 10  # to gather stage 3's weights
  compiling: 240  # on a config's first launch, and a quarter of that later. It gains nothing here.
  cores: 96
  cores_beside_a_trial: 64  # for dry runs. Release 0.1.0 leaves none.
  # How the truth differs from the predictions:
  median_speed_error: 0.15  # drawn once for each stage
  peak_error: 0.03  # a standard deviation, drawn once for each stage, micro batch, checkpointing and offload
  lost_to_the_allocator: 0.013  # of the peak, as in three full dry runs of these jobs
  noise_between_launches: 0.01
  noise_within_a_launch: 0.005
jobs:  # A dry run's time is that of a full one of the job, on one core of an AMD EPYC.
  7b:
    dry_runs: 7b
    dry_run: 6
  7b-script:
    dry_runs: 7b
    dry_run: 6
    script_start: 120  # it loads its weights and its data. Its survey costs one such launch more.
  7b-batch-512:
    dry_runs: 7b-batch-512
    dry_run: 6
  70b:
    dry_runs: 70b
    dry_run: 20
    own_loop_start: 90
    saving: 60
