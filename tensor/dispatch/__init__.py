"""How an operator runs on DistTensors: its rule, the choice of layouts, and the call on the local shards."""
