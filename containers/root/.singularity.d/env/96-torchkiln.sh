# shellcheck shell=bash
# The runtime hides the host's variables while it reads this file, and afterwards restores each one
# that is not set here. Setting a variable to nothing is therefore how to drop it. A value given with
# --env or APPTAINERENV_ is applied later, and wins.
while IFS='=' read -r torchkiln_name torchkiln_value; do
    # What a base image has set is not the host's.
    if test -v "$torchkiln_name"; then
        continue
    fi
    case $torchkiln_name=$torchkiln_value in
    PYTHONPATH=* | PYTHONHOME=* | VIRTUAL_ENV=* | BASH_ENV=* | LC_*)
        export "$torchkiln_name="
        ;;
    # Certificates and compilers are dropped when their path leads nowhere in here.
    SSL_CERT_FILE=* | SSL_CERT_DIR=* | REQUESTS_CA_BUNDLE=* | CURL_CA_BUNDLE=* | PIP_CERT=* | \
        GIT_SSL_CAINFO=* | AWS_CA_BUNDLE=* | HTTPLIB2_CA_CERTS=* | GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=* | \
        CC=/* | CXX=/*)
        [ -e "$torchkiln_value" ] || export "$torchkiln_name="
        ;;
    CC=* | CXX=*)
        [ -e "/usr/bin/$torchkiln_value" ] || export "$torchkiln_name="
        ;;
    esac
done <<<"${__exported_env__:-}"
unset torchkiln_name torchkiln_value

# The host's locale is not in the image.
export LANG="${LANG:-C.UTF-8}"

# Triton looks for the driver in the linker's cache, which cannot know what --nv binds.
# With --nvccli the driver is elsewhere, and the cache is written afresh.
if [ -e /.singularity.d/libs/libcuda.so.1 ]; then
    export TRITON_LIBCUDA_PATH=/.singularity.d/libs
fi

export PATH="${PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}"
export CONDA_PREFIX=/opt/env
# shellcheck source=/dev/null
. "$CONDA_PREFIX/share/torchkiln/environment.sh"
