"""Estimates a profile from a model's config.json and a GPU's data sheet.

config.py        finds the config.json: on disk, in Hugging Face's cache, or through hub.py
config_keys.py   reads its keys, whatever a model family calls them
layers.py        counts the layers of each kind
quantization.py  finds the number format of each part of the weights
shape.py         works out the sizes of the weights, the attention and the state
gpus.py          lists the GPUs' data sheets
engines.py       says how much of a GPU's memory each engine takes
estimate.py      turns a shape, a GPU and an engine into memory sizes and times
host_memory.py   says how much of a node's RAM is left for KV
"""


class EstimateError(Exception):
    """No estimate can be made. The message says why, and what to change."""
