"""Reading users' files: tables, treebanks, items and labelled examples."""
