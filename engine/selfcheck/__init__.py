"""`surefoot selfcheck`: checks that need no download, for a new machine."""
