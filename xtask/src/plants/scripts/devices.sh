# shellcheck shell=dash
# Devices and features for the lab's host. Devices are plugged into a running guest.

# shellcheck source=../../lab/scripts/helpers.sh
. /opt/lab/helpers.sh

# load_modules SET [PARAMETER...]: the parameters are for the last module of the set.
load_modules() {
  local module last='' set="$1"
  shift
  # One that another set has loaded is refused.
  for module in "/opt/lab/modules/$set"/*; do
    [ -z "$last" ] || insmod "$last" 2>/dev/null || true
    last=$module
  done
  insmod "$last" "$@"
}

# guest_modules N SET
guest_modules() {
  in_guest "$1" "for module in /opt/lab/modules/$2/*; do insmod \$module 2>/dev/null || true; done"
}

# thread N ID: the host thread of a vCPU of guest N, by KVM's own account.
thread() {
  cat /sys/kernel/debug/kvm/"$(cat "/run/vm$1.pid")"-*/"vcpu$2/pid"
}

# host_disk: gives the host /dev/sda, a SCSI disk of 64 MiB in memory.
host_disk() {
  [ -b /dev/sda ] || load_modules disk dev_size_mb=64 delay=0
  wait_for test -b /dev/sda
  disk_delay 0
}

# disk_delay MS: how long /dev/sda takes for each request from now on, below 1000.
disk_delay() {
  wait_for sh -c "echo $(($1 * 1000000 + 1000)) >/sys/bus/pseudo/drivers/scsi_debug/ndelay" 2>/dev/null
}

# add_disk N DEVICE [iothread]: gives guest N /dev/vda, served by QEMU's main loop or an I/O thread.
add_disk() {
  guest_modules "$1" virtio
  [ -z "${3:-}" ] || monitor "$1" object_add iothread,id=io
  monitor "$1" "drive_add 0 if=none,id=disk,file=$2,format=raw,cache=none,aio=native" >/dev/null
  monitor "$1" "device_add virtio-blk-pci,id=blk,drive=disk${3:+,iothread=io}"
  wait_for in_guest "$1" test -b /dev/vda
}

# add_vhost_net N: gives guest N eth1, with vhost and the address 10.1.N.2. The host is 10.1.N.1.
add_vhost_net() {
  load_modules net
  monitor "$1" "netdev_add tap,id=vhost,ifname=vtap$1,script=no,downscript=no,vhost=on"
  monitor "$1" device_add virtio-net-pci,id=nic,netdev=vhost,romfile=
  ip addr add "10.1.$1.1/24" dev "vtap$1"
  ip link set "vtap$1" up
  wait_for in_guest "$1" "ip link set eth1 up && ip addr add 10.1.$1.2/24 dev eth1" >/dev/null
}

# add_balloon N: after this, "monitor N balloon MIB" sets the guest's memory.
add_balloon() {
  guest_modules "$1" virtio
  monitor "$1" device_add virtio-balloon-pci,id=balloon
  wait_for in_guest "$1" 'ls /sys/bus/virtio/drivers/virtio_balloon/virtio*' >/dev/null
}

# host_swap /dev/sda, or /dev/zram0 [ALGORITHM]
host_swap() {
  if [ "$1" = /dev/zram0 ]; then
    load_modules zram
    echo "${2:-lz4}" >/sys/block/zram0/comp_algorithm
    echo 512M >/sys/block/zram0/disksize
  else
    host_disk
  fi
  echo 0 >/proc/sys/vm/page-cluster
  mkswap "$1" >/dev/null && swapon "$1"
}

# host_thp always|never: whether memory that a guest touches from now on comes in huge pages.
host_thp() {
  echo "$1" >/sys/kernel/mm/transparent_hugepage/enabled
}

# page_out N FILE: swaps out the host's pages under a file of guest N.
page_out() {
  in_guest "$1" "lab-work where $2" | lab-work page-out "$(cat "/run/vm$1.pid")"
}
