# shellcheck shell=dash
# What scripts can use on the host and in the guests alike.

# busybox prefers its own applet to a program of the same name.
alias nsenter=/usr/local/bin/nsenter setpriv=/usr/local/bin/setpriv setsid=/usr/local/bin/setsid
alias taskset=/usr/local/bin/taskset unshare=/usr/local/bin/unshare

# as_user PROGRAM ARG...: runs it without privileges.
alias as_user='/usr/local/bin/setpriv --reuid 1000 --regid 1000 --clear-groups'

# wait_for COMMAND ARG...: repeats it until it succeeds, for $PATIENCE seconds at most.
wait_for() {
  local now deadline
  read -r now _ </proc/uptime
  deadline=$((${now%.*} + ${PATIENCE:-90}))
  until "$@"; do
    read -r now _ </proc/uptime
    [ "${now%.*}" -lt "$deadline" ] || { echo "gave up waiting for: $*" >&2; return 1; }
    sleep 0.1
  done
}

# spawn NAME PROGRAM ARG...: starts it in the background, for this or a later script to await.
# Its pid is in /run/NAME.pid and its output in /tmp/NAME.log.
spawn() {
  local name="$1"
  shift
  rm -f "/run/$name.pid" "/run/$name.status"
  # shellcheck disable=SC2016 # The inner shells expand these.
  /usr/local/bin/setsid -f sh -c '
    sh -c "echo \$\$ >/run/$0.pid; exec \"\$@\"" sh "$@"; echo $? >"/run/$0.status"
  ' "$name" "$@" >"/tmp/$name.log" 2>&1 </dev/null
  wait_for test -s "/run/$name.pid"
}

# signal NAME SIGNAL: sends it to what spawn started.
signal() {
  kill "-$2" "$(cat "/run/$1.pid")"
}

# await NAME: waits for what spawn started, and returns its status.
await() {
  wait_for test -s "/run/$1.status" || return 124
  return "$(cat "/run/$1.status")"
}

# small_disk DIR SIZE: a file system that is soon full.
small_disk() {
  mkdir -p "$1" && mount -t tmpfs -o "size=$2" small "$1"
}

# use_cgroup_v1: replaces the unified hierarchy with one for each controller.
use_cgroup_v1() {
  local name
  umount /sys/fs/cgroup && mount -t tmpfs cgroups /sys/fs/cgroup || return
  for name in cpu,cpuacct devices freezer pids; do
    mkdir "/sys/fs/cgroup/$name" && mount -t cgroup -o "$name" cgroup "/sys/fs/cgroup/$name" || return
  done
  mkdir /sys/fs/cgroup/systemd && mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
}

# use_cgroup_hybrid: the same, with the unified hierarchy beside them.
use_cgroup_hybrid() {
  use_cgroup_v1 && mkdir /sys/fs/cgroup/unified && mount -t cgroup2 none /sys/fs/cgroup/unified
}
