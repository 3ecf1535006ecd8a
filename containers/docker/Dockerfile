# @@SUMMARY
# Every package is checked against the sha256 in lock/. Nothing here needs BuildKit.
ARG BASE=@@BASE
FROM ${BASE}

# Mirrors, if you need them.
ARG CONDA_CHANNEL_ALIAS=@@CONDA_ALIAS
ARG PIP_INDEX_URL=@@PIP_INDEX
ARG TORCH_INDEX=@@TORCH_INDEX

WORKDIR /opt/recipe
RUN missing=$(for tool in @@TOOLS; do command -v "$tool" >/dev/null || echo "$tool"; done); \
    [ -s /etc/ssl/certs/ca-certificates.crt ] || missing="$missing ca-certificates"; \
    if [ -n "$missing" ]; then \
        apt-get -o APT::Sandbox::User=root update && \
        DEBIAN_FRONTEND=noninteractive apt-get -o APT::Sandbox::User=root install -y --no-install-recommends $missing && \
        rm -rf /var/lib/apt/lists/*; \
    fi
COPY certificates certificates
RUN [ -s certificates/bundle.crt ] || cp /etc/ssl/certs/ca-certificates.crt certificates/bundle.crt

ADD @@MICROMAMBA_URL micromamba.tar.bz2
COPY lock/conda-lock.yml .
RUN echo "@@MICROMAMBA_SHA256  micromamba.tar.bz2" | sha256sum -c && \
    tar -xjf micromamba.tar.bz2 --no-same-owner bin/micromamba && \
    sed -i "s|\${CONDA_CHANNEL_ALIAS}|$CONDA_CHANNEL_ALIAS|" conda-lock.yml && \
    bin/micromamba create --yes --quiet --no-rc --ssl-verify "$PWD/certificates/bundle.crt" \
        --root-prefix "$PWD/mamba" --prefix /opt/env --file conda-lock.yml && \
    rm -rf bin mamba micromamba.tar.bz2

ENV PATH=/opt/env/bin:$PATH PYTHONNOUSERSITE=1 LANG=C.UTF-8
COPY pip .
# Python's own copy of pip installs, since the lock may hold another. What needs torch to build gets it on a second try.
RUN export PIP_CERT="$PWD/certificates/bundle.crt" PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 && \
    pip=$(ls "$(python -c "import ensurepip; print(ensurepip.__path__[0])")"/_bundled/pip-*.whl) && \
    install() { python "$pip/pip" install --no-deps -r indexes.txt "$@"; } && \
    { [ ! -s wheels.txt ] || install @@TORCH_OPTION --require-hashes -r wheels.txt; } && \
    while read -r line; do \
        echo "$line" > one.txt && { install -r one.txt || install --no-build-isolation -r one.txt; } || exit; \
    done < sources.txt && \
    { python -m compileall -qq -f -j 0 --invalidation-mode unchecked-hash "${pip%/ensurepip/*}" || true; }

WORKDIR /
COPY prefix /opt/env
COPY bench /opt/env/share/torchkiln/bench
COPY lock /opt/env/share/torchkiln/lock
COPY manifest.json /opt/env/share/torchkiln/
COPY apptainer /.singularity.d/env
RUN chmod 755 /opt/env/bin/torchkiln-* && rm -rf /opt/recipe

ENTRYPOINT ["/opt/env/bin/torchkiln-exec"]
CMD ["python"]
