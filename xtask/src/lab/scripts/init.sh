#!/bin/busybox sh
# shellcheck shell=dash
# The first process of the host and of each guest.

# Containers need pivot_root, which refuses the initramfs itself but takes a bind mount of it.
if [ -z "${REBOUND:-}" ]; then
  /bin/busybox --install -s /bin
  mount --bind / /mnt && cd /mnt && mount --move . / && REBOUND=1 exec chroot . /init
fi

export PATH=/usr/local/bin:/usr/bin:/bin HOME=/root
chmod 755 /
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
mount -t tracefs none /sys/kernel/tracing
mount -t debugfs none /sys/kernel/debug
mount -t cgroup2 none /sys/fs/cgroup
mount -t bpf none /sys/fs/bpf
# An address is usable at once, without the search for a duplicate.
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
ip link set lo up
for module in /modules/*; do insmod "$module"; done

# Not exec: while it waits for a child, this shell reaps the orphans too.
sh /start
