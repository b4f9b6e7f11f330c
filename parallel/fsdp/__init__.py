"""ShardedParam parameters: gathering them for a unit's call, and reducing their gradients."""
