"""Studies: grids of runs, their files, presets, scheduler and executors."""
