"""The one comparison: assertions, gathering of shards, inventories of state, and tolerances."""
