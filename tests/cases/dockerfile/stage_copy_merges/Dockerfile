FROM localhost/base:1 AS b
RUN mkdir -p /s/a /s/b; echo 1 >/s/a/f; echo 2 >/s/b/g; echo 3 >/s/a/.h
FROM localhost/base:1
COPY --from=b /s/*/* /o/
RUN cd /o && find . | sort | while read -r f; do stat -c '%N %a %u:%g' "$f"; done > /out
