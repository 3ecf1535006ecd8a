ARG REGISTRY
FROM ${REGISTRY}/rich:1 AS other
FROM localhost/base:1
RUN mkdir -p '/a b' && cd '/a b' && echo 1 > x.whl && echo 2 > y.txt && ln -s '/a b/y.txt' /link
FROM localhost/base:1
COPY --from=1 ["/a b/*.whl", "/link", "/opt/"]
COPY --from=other /etc/group /opt/group
COPY --from=localhost/base:1 /etc/passwd /opt/passwd
