"""The course: lessons in Markdown, which `spmdsim learn` runs and writes as notebooks or as web pages.

`source.py` reads a lesson, `running.py` runs its cells, `notebook.py` and `page.py` render the result, and
`folder.py` writes it.
"""
