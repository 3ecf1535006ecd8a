/* A linker script for -lcuda. A runtime may bind the driver under its versioned name alone. */
SEARCH_DIR("/.singularity.d/libs")
SEARCH_DIR("/usr/lib64")
INPUT(libcuda.so.1)
