FROM localhost/base:1 AS b
RUN mkdir -p /opt/c-12/lib; echo l >/opt/c-12/lib/libx.so.1; ln -s /opt/c-12 /opt/c
FROM localhost/base:1
COPY --from=b /opt/c/lib/libx* /o/
RUN cd /o && find . | sort | while read -r f; do stat -c '%N %a %u:%g' "$f"; done > /out
