FROM localhost/base:1
RUN echo 'w:x:1234:77::/:/bin/sh' >> /etc/passwd && echo 'g:x:88:' >> /etc/group
COPY --chown=w:g d /opt/new/d
COPY --chown=55 d/f /opt/f
RUN stat -c '%n %u:%g' /opt /opt/new /opt/new/d/f /opt/f > /out
