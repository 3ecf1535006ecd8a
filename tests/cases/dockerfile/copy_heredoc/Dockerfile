FROM localhost/base:1
ARG WHO=world
COPY <<EOF /opt/a
hello "$WHO"
%post
EOF
COPY --chmod=755 <<'ONE' /opt/
$WHO
ONE
