# The built-in base, installed as /usr. After a change here, run `invoke pins`.
channels: [conda-forge]
dependencies:
  # The image's glibc: as new as the hosts whose libraries --nv binds, and older than
  # 2.41, which refuses to load old torch builds.
  - sysroot_linux-64=2.39
  - ca-certificates
  # What wheels expect a system to have.
  - libgcc
  - libgomp
  - libstdcxx
  - libzlib
  - libnuma
  - rdma-core  # without it NCCL falls back from InfiniBand to TCP
  - bash
  - bzip2
  - coreutils
  - curl
  - diffutils
  - findutils
  - font-ttf-dejavu-sans-mono  # it holds DejaVuSans.ttf, which plotting code asks for by name
  - gawk
  - grep
  - gzip
  - less
  - openssh
  - procps-ng
  - sed
  - tar
  - unzip
  - wget
  - which
  - xz
  # For torch.compile; `compiler = false` leaves these out. What GCC 13 compiles
  # loads with the libstdc++ of any recent conda environment.
  - binutils
  - gxx=13
  - libxcrypt  # Python.h of 3.7 and 3.8 includes its crypt.h
  - make
  - ninja  # torch.utils.cpp_extension builds with it
