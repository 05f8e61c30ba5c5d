# shellcheck shell=dash
# Guest $N, once it has booted: a shell for each connection to TCP port 23.

hostname "vm$N"
ip addr add "10.0.$N.2/24" dev eth0
ip addr add "fd00:$N::2/64" dev eth0
ip link set eth0 up
echo "GUEST READY"
nc -ll -p 23 -e /bin/sh
