"""The probes that watch a training run, and the record that they write."""
