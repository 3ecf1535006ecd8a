"""The self-test, which tries what real training needs beyond a matrix product. runner.py runs its checks."""
