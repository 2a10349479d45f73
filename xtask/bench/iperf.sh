#!/bin/sh
# Runs one TCP stream from ribs0 to ribs1 for $1 seconds, as the command of `ribs-sim tap` in a
# network namespace of its own. Further arguments are the client's.
# Prints the clock ticks that the simulator used, and iperf3's JSON.
set -eu

unshare --net sleep $(($1 + 60)) >/dev/null 2>&1 &
holder=$!
trap 'kill $holder' EXIT
while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
far() { nsenter --target $holder --net "$@"; }
ticks() { awk '{ print $14 + $15 }' /proc/$PPID/stat; }

ip link set ribs1 netns $holder
ip address add 192.0.2.1/24 dev ribs0
ip link set ribs0 up
far ip address add 192.0.2.2/24 dev ribs1
far ip link set ribs1 up
far timeout $(($1 + 50)) iperf3 --server --one-off >/dev/null 2>&1 &
# A packet of the full MTU that may not be fragmented shows that the connections are open.
ping -q -c 2 -i 0.2 -w 30 -M 'do' -s 65492 192.0.2.2 >&2
until far ss --listening --tcp --numeric | grep -q :5201; do kill -0 $!; sleep 0.1; done

before=$(ticks)
report=$(timeout $(($1 + 40)) iperf3 --client 192.0.2.2 --interval 0 --json --time "$@")
echo $(($(ticks) - before))
echo "$report"
