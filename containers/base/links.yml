# The links that a base with a compiler gets, each with its target. An image holds a copy, which `verify` follows.
# {conda} is conda's name for the platform, {usual} is Debian's, and {gcc} is the version of GCC.

# ROCm compiles kernels at run time with clang, which does not look for headers under conda's names.
usr/lib/gcc/{usual}: /usr/lib/gcc/{conda}
usr/lib/gcc/{conda}/{gcc}/include/c++/{usual}: /usr/lib/gcc/{conda}/{gcc}/include/c++/{conda}
usr/include/c++/{gcc}: /usr/lib/gcc/{conda}/{gcc}/include/c++
usr/include/{usual}: /usr/{conda}/sysroot/usr/include
# glibc has left this header to libxcrypt.
usr/{conda}/sysroot/usr/include/crypt.h: /usr/include/crypt.h
# Triton 2.1 wants this name in the linker's cache.
usr/lib/libcuda.so: /.singularity.d/libs/libcuda.so.1
# This serves -lcuda where a runtime has put the driver in another folder.
usr/{conda}/sysroot/lib64/libcuda.so: /usr/share/torchkiln/libcuda.ld
