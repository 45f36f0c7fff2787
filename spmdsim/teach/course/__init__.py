"""The course: lessons in Markdown, which `spmdsim learn` runs and writes as notebooks or as web pages.

`source.py` reads a lesson, `running.py` runs its cells, and `notebook.py` and `page.py` write the result.
"""
