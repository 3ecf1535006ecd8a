FROM localhost/base:1
RUN mkdir -p /x/s
COPY --chown=1000:1000 d /x
COPY d /environment
RUN stat -c '%n %u' /x /x/s /x/s/f /environment/s/f > /out
