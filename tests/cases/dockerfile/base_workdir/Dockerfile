ARG REGISTRY
FROM ${REGISTRY}/rich:1
COPY a.txt .
RUN pwd > /out && cat a.txt >> /out
WORKDIR sub
ENTRYPOINT ["pwd"]
