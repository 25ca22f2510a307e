"""The capacity search behind `loadgen capacity`: it finds the highest load at which each deployment meets the SLO.

A *trial* is one deployment at one load, pooled over seeds. A *load sweep* is the trials of one deployment. Its loads
lie on a grid of *steps* that are 2% apart. The files, in the order in which a search uses them:

traffic.py         how many agents a load is, the load to start from, and the length of a run
candidates.py      the deployments to compare
obstacles.py       what would prevent a verdict
comparison.py      which deployments to search, and which to recommend
sweep.py           one deployment's load sweep, and bisection for `--full`
estimation.py      the default way to find a capacity, in fewer trials
trials.py          runs trials on every core
seed_run.py        one simulated run of a trial
steady_state.py    the workload of such a run
checkpoint.py      saves those runs, so that a search can be resumed
present_load.py    whether the user's load fits, and how many GPUs it needs
advice.py          the verdict, in words
configs.py         the recommendation as router.yaml and node.env
"""
