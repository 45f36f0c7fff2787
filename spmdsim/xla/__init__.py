"""The real XLA, as a reference: observe what it decides, compare that with a prediction, and diff any two."""

from spmdsim.xla.child import reusing
from spmdsim.xla.comparison import Comparison, compare
from spmdsim.xla.difference import Diff, diff
from spmdsim.xla.observation import Observation, observe
from spmdsim.xla.profile.measured import Profile, read_profile

__all__ = ["Comparison", "Diff", "Observation", "Profile", "compare", "diff", "observe", "read_profile", "reusing"]
