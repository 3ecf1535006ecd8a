FROM localhost/base:1
COPY conf/* /opt/
COPY latest.txt /srv/got
