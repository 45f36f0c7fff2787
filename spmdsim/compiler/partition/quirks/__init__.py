"""XLA's oddities: what nobody would design, but a prediction has to follow. Skip this folder on a first reading.

named_shardings    a sharding has two forms: by axis names, and as a device array
missed_trades      a reshard from one form to the other misses its all-to-all
merging            gather and scatter merge tilings differently in each form
scatter            reshards that a scatter makes though it has no need of them
halos              when two windows share one halo exchange
renumbering        devices are numbered anew for each op of a partly manual region
unreduced          where following XLA would give a wrong sum
wrong_numbers      what the user is told where XLA's result is wrong

The first two touch every op and every reshard, so they work through `context.Hooks`. The others are functions, each
called from the one place that it concerns.
"""
