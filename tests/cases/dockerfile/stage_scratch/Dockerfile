FROM scratch AS files
COPY a.txt /data/
FROM localhost/base:1
COPY --from=files / /opt/all
