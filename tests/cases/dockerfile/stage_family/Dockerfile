FROM localhost/base:1 AS base
ARG N=1
ENV A=a
WORKDIR /srv
RUN cat /proc/sys/kernel/random/uuid > id && rm /bin/yes && mkdir -m 777 own && chown 1000 own
CMD ["sh", "-c", "pwd; echo $A $BASE_LIBS"]

FROM base AS middle
RUN cat /proc/sys/kernel/random/uuid >> id

FROM middle AS left
RUN cp id left

FROM middle
COPY --from=left /srv/left .
COPY --from=base /srv/id first
RUN cmp id left && head -n 1 id | cmp - first && echo "$A $(stat -c %u own) $(ls /bin/yes 2>/dev/null)" > /out
