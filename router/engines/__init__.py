"""What workers speak: probes, metrics, each handoff's transfer params, and KV events."""
