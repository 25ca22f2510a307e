"""One module for each `loadgen` command: options in, a table or JSON out."""
