"""Building the packages that come as source, with the compilers and the build requirements of the lock."""
