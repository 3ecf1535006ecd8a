FROM localhost/base:1 AS b
RUN mkdir /s; echo 1 >/s/f; echo 2 >/s/.env
FROM localhost/base:1
COPY --from=b /s/* /o/
COPY --from=b /s/.e* /o/2/
RUN cd /o && find . | sort | while read -r f; do stat -c '%N %a %u:%g' "$f"; done > /out
