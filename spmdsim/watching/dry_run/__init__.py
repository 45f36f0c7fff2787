"""Runs a script at full size on a cluster that is not there.

    script ─► jax ─► cluster.py        the target's devices and hosts, as Python objects
                     executables.py    a program is predicted where it would be compiled
                     arrays.py         its results: small.py computes them, or placeholders.py makes them up
           ─► files.py, savers.py      what it writes goes to a scratch folder; sandbox.py refuses the rest
              checkpoints.py           what Orbax is given stays in memory

`run.py` puts them together, `settling.py` and `stalls.py` say when there is nothing more to see, and `answer.py` words
the result. All that is patched is undone on exit. Only the guard on files may be imported before the script has
imported jax.
"""
