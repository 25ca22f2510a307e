"""The workbench: traces, a simulated fleet, replays and studies."""
