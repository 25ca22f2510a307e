"""The engine model and `loadgen profile` against benchmark runs on real GPUs."""
