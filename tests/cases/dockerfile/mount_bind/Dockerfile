FROM localhost/base:1 AS first
RUN mkdir /w && echo wheel > /w/a.whl
FROM localhost/base:1
WORKDIR /src
RUN --mount=type=bind,target=. cat req.txt > /out
RUN --mount=from=first,source=/w,target=/mnt/w --mount=source=req.txt,target=/tmp/r.txt --mount=type=tmpfs,target=/t cat /mnt/w/a.whl /tmp/r.txt >> /out && touch /t/x
RUN ls -A /src /tmp >> /out
