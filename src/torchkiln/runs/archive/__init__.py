"""Archives: one tar file with all that is needed to replay some runs. contents.py describes its layout."""
