#!/usr/bin/env bash
# Runs a command in a network namespace that has only loopback, so that no client can call home.
exec unshare --map-root-user --net sh -c 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"' isolated "$@"
