"""Compiles functions of DistTensors, in two steps.

Dynamo captures the one-device graph, with symbolic sizes and without layouts (`capture`). The first call with given
layouts and sizes runs that graph through the ordinary dispatch, and records what this rank does (`recorder`). Later
calls replay the record, or a compiler's version of it (`lowering`).

The back ends "eager" and "aot_eager" replay the record's operators one by one.

The two steps set the limits. One graph serves all layouts, so a function cannot ask about them. A record would keep the
first values that the host reads. Its results have their own memory, so a function can neither return views nor write to
its arguments, be it through `.data` or a `reshard`. The graph knows only the functions of `layout_methods`,
and attention. Higher-order operators, such as `checkpoint` and `torch.cond`, cannot take DistTensors in it.
"""
