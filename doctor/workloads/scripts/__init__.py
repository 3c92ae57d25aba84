"""Shell and sbatch scripts, as deploy files."""
