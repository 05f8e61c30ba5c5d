# shellcheck shell=dash
# What scripts can use on the host.

# shellcheck source=guests.sh
. /guests.sh
# shellcheck source=common.sh
. /opt/lab/common.sh

# in_guest N COMMAND: runs it in guest N, prints its output and errors, and returns its status.
in_guest() {
  local n="$1"
  shift
  in_guest_apart "$n" "exec 2>&1; $*"
}

# in_guest_apart N COMMAND: the same, with its errors on standard error.
in_guest_apart() {
  local mark='--end-of-stream--' reply
  # The output goes to files, so that what the command leaves running holds nothing up.
  reply=$(nc "10.0.$1.2" 23 <<END
IFS= read -r -d '' script <<'$mark'
$2
$mark
[ ! -e /run/common.sh ] || . /run/common.sh
(cd /tmp; eval "\$script") </dev/null >/run/\$\$.out 2>/run/\$\$.err
status=\$?
for stream in out err; do
  [ ! -s /run/\$\$.\$stream ] || cat /run/\$\$.\$stream
  printf %s $mark
done
echo \$status; exit
END
  ) || true
  case $reply in
    *"$mark"*"$mark"*) ;;
    *) echo "guest $1 does not answer" >&2; return 125 ;;
  esac
  printf %s "${reply%%"$mark"*}"
  reply=${reply#*"$mark"}
  printf %s "${reply%%"$mark"*}" >&2
  return "${reply#*"$mark"}"
}

# equip_guest N: gives it the tools. They are read from the host when first used, except tracer,
# whose page faults would show in the traces.
equip_guest() {
  in_guest "$1" "
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose lab /opt/lab
    date -s @$(date +%s) >/dev/null
    ln -s /opt/lab/lib/* /usr/lib/
    ln -s /opt/lab/bin/* /usr/local/bin/
    cp /opt/lab/common.sh /run/
    cat /opt/lab/bin/tracer >/dev/null"
}

# start_guest N [SMP [QEMU_ARG...]]: boots vmN, with the CID N+2 and the address 10.0.N.2.
# SMP is QEMU's -smp: 4,sockets=2,cores=3,maxcpus=6 gives the sparse vCPU ids 0, 1, 2 and 4.
start_guest() {
  local n="$1" cpus="${2:-2}"
  shift $(($# < 2 ? $# : 2))
  launch_guest "$n" "$cpus" -device "vhost-vsock-pci,guest-cid=$((n + 2))" "$@" && equip_guest "$n"
}

# start_hybrid_guest N [SMP [QEMU_ARG...]]: the same, with Firecracker's kind of vsock. Connect to
# the Unix socket /run/vmN.vsock and send "CONNECT port\n". The guest reaches port P at
# /run/vmN.vsock_P.
start_hybrid_guest() {
  local n="$1" cpus="${2:-2}"
  shift $(($# < 2 ? $# : 2))
  spawn "vm$n.vsock" vhost-device-vsock --guest-cid $((n + 2)) --socket "/run/vm$n.vhost" \
    --uds-path "/run/vm$n.vsock"
  wait_for test -S "/run/vm$n.vhost" || return
  launch_guest "$n" "$cpus" -object memory-backend-memfd,id=ram,size=384M,share=on \
    -M memory-backend=ram -chardev "socket,id=vsock,path=/run/vm$n.vhost" \
    -device vhost-user-vsock-pci,chardev=vsock "$@" && equip_guest "$n"
}

# start_fifo_guest N [VCPUS]: as start_guest, with the virtio-serial ports of trace-cmd setup-guest.
start_fifo_guest() {
  local n="$1" cpus="${2:-2}" dir="/var/lib/trace-cmd/virt/vm$1" port
  mkdir -p "$dir"
  set -- -device virtio-serial-pci
  for port in $(seq 0 $((cpus - 1))); do
    port=trace-pipe-cpu$port
    mkfifo "$dir/$port.in" "$dir/$port.out"
    set -- "$@" -chardev "pipe,id=$port,path=$dir/$port" \
      -device "virtserialport,chardev=$port,name=$port"
  done
  start_guest "$n" "$cpus" "$@" || return
  # shellcheck disable=SC2016 # The guest expands these.
  in_guest "$n" 'mkdir /dev/virtio-ports; cd /sys/class/virtio-ports
    for port in *; do ln -s "../$port" "/dev/virtio-ports/$(cat "$port/name")"; done'
}

# start_agent N [PROGRAM ARG...]: spawns "tracer agent", or another, in guest N under the name
# "agent", and waits until it listens on port 823, or on the one after -p.
start_agent() {
  local n="$1" port=823 word previous=
  shift
  [ $# -gt 0 ] || set -- tracer agent
  for word; do
    [ "$previous" != -p ] || port=$word
    previous=$word
  done
  in_guest "$n" "spawn agent $*; wait-listening $port || { cat /tmp/agent.log; exit 1; }"
}

# monitor N COMMAND: gives QEMU's monitor a command, such as stop, cont or device_add.
monitor() {
  local n="$1"
  shift
  echo "$*" | socat -t 60 - "UNIX-CONNECT:/run/vm$n.monitor" | tr -d '\r' | sed '1d; /^(qemu)/d'
}

# start_container ID CGROUP PROGRAM ARG...: runs it with crun, or with $RUNTIME, in pid and mount
# namespaces of its own. It has the host's programs and /tmp. Its output is in /tmp/ID.log.
start_container() {
  local id="$1" cgroup="$2" bundle="/run/bundles/$1" words mounts='' dir
  shift 2
  mkdir -p "$bundle/rootfs"
  ln -sf usr/lib "$bundle/rootfs/lib"
  for dir in bin lib64 opt tmp usr; do
    mounts="$mounts, {\"destination\": \"/$dir\", \"source\": \"/$dir\", \"options\": [\"rbind\"]}"
  done
  words=$(printf '"%s",' "$@")
  cat >"$bundle/config.json" <<END
{"ociVersion": "1.0.0", "root": {"path": "rootfs"},
 "process": {"args": [${words%,}], "cwd": "/tmp", "env": ["PATH=$PATH"], "user": {"uid": 0, "gid": 0}},
 "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "dev"} $mounts],
 "linux": {"cgroupsPath": "$cgroup", "namespaces": [{"type": "pid"}, {"type": "mount"}]}}
END
  "${RUNTIME:-crun}" run --detach --bundle "$bundle" "$id" >"/tmp/$id.log" 2>&1 && return
  cat "/tmp/$id.log" >&2
  return 1
}

# knowing_vm1 PROGRAM ARG...: runs a stock host so that its kvm sync works every time. It finds a VM
# only if it happens to see a sleeping vCPU woken, and otherwise looks for the pid -1 in debugfs.
knowing_vm1() {
  # shellcheck disable=SC2016 # The inner shell expands these.
  unshare -m sh -ec 'vm=$(echo /sys/kernel/debug/kvm/"$(cat /run/vm1.pid)"-*)
    for name in "${vm##*/}" -1-0; do
      mkdir -p "/run/kvm/$name"
      mount --bind "$vm" "/run/kvm/$name"
    done
    mount --rbind /run/kvm /sys/kernel/debug/kvm
    exec "$@"' sh "$@"
}
