FROM localhost/base:1
RUN --mount=type=secret,id=token --mount=type=secret,id=absent cat /run/secrets/token > /out && ! test -s /run/secrets/absent
RUN test -e /run/secrets/token || echo gone >> /out
