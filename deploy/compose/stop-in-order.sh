#!/bin/bash
# stop-in-order.sh router|after-router COMMAND...
#
# Runs a container's command, so that the engines outlive the router's open replies. Compose stops the router first,
# but at a reboot Docker sends SIGTERM to every container at once. So the router's container locks this file, which
# all have mounted, from its SIGTERM until it ends. The others wait for that lock before they pass SIGTERM on.

# $! is the command's process. It is empty if the signal came before the command was started.
pass_on_term() {
  [ -n "$!" ] || exit 0
  kill -TERM "$!"
}

stop_router() {
  exec 9<"$0"
  flock 9
  pass_on_term
}

stop_after_router() {
  sleep 1  # for the router to take the lock
  flock --shared "$0" true
  pass_on_term
}

main() {
  role=$1
  shift
  ulimit -Sn hard  # Docker's soft limit can be 1,024 files
  if [ "$role" = router ]; then
    trap stop_router TERM
    trap 'kill -HUP "$!"' HUP
  else
    trap stop_after_router TERM
  fi
  "$@" &
  while kill -0 "$!" 2>/dev/null; do
    wait "$!"  # a signal ends this too
  done
  wait "$!"
  exit
}

main "$@"
