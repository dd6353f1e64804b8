"""`surefoot bench MODEL`: compares speculative configs on engines in this process."""
