"""Protocol files, run folders, reports and the command line."""
