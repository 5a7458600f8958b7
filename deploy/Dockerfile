# One image for controllers, agents and the command line. Its context is the directory of packages:
#
#   deploy/package
#   docker build --build-arg BASE=debian:bookworm-slim --file deploy/Dockerfile --tag leasehand target/packages
#
# BASE is any Debian or Ubuntu image that is no older than the machine that built the packages.
ARG BASE
FROM ${BASE}

COPY leasehand_*.deb leasehand-agent_*.deb /tmp/packages/
RUN dpkg --install /tmp/packages/*.deb && rm -r /tmp/packages

USER leasehand
EXPOSE 7410
ENTRYPOINT ["leasehand"]
CMD ["--help"]
