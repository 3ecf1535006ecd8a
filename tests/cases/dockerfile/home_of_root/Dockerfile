FROM localhost/base:1
RUN mkdir -p ~/.local/bin && printf '#!/bin/sh\necho tool\n' > ~/.local/bin/tool && chmod +x ~/.local/bin/tool
RUN echo 'export FROM_RC=yes' >> ~/.bashrc
ENV PATH=/root/.local/bin:$PATH
CMD ["bash", "-c", "tool; . ~/.bashrc; echo $FROM_RC"]
