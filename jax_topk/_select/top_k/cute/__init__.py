"""The bitonic kernel in CuTe DSL. Only dsl.py imports the DSL, which is an optional extra."""
