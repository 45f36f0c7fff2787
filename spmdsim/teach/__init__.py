"""For learners: a reshard or an einsum on one line, with no JAX set-up, and the checks behind the lessons' exercises.

print(explain("A[I@x,J@y] * B[J@y,K] -> C[I@x,K]", "x=2,y=4"))
check("all_reduce over y", plan)
"""

from spmdsim.teach.exercises import check
from spmdsim.teach.explanation import Explanation, explain
from spmdsim.teach.feedback import Feedback

__all__ = ["Explanation", "Feedback", "check", "explain"]
