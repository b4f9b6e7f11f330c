"""Compiles functions of DistTensors, in two steps.

Dynamo captures the one-device graph, with symbolic sizes and without layouts (`capture`). The first call with given
layouts and sizes runs that graph through the ordinary dispatch, and records what this rank does (`recorder`). Later
calls replay the record, or a compiler's version of it (`lowering`).
"""
