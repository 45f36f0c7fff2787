"""For learners and teachers: a reshard or an einsum on one line, and the marking of exercises and puzzles.

print(explain("A[I@x,J@y] * B[J@y,K] -> C[I@x,K]", "x=2,y=4"))
check("all_reduce over y", plan)
Puzzle(jnp.sum, ["f32[64@x]"], "f32[]", mesh, max_sent="6 B").check(my_sum)
"""

from spmdsim.teach.exercises import check
from spmdsim.teach.explanation import Explanation, explain
from spmdsim.teach.feedback import Feedback
from spmdsim.teach.puzzles import Puzzle

__all__ = ["Explanation", "Feedback", "Puzzle", "check", "explain"]
