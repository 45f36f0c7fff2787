"""What to change: edits of a program, each tried by predicting again."""
