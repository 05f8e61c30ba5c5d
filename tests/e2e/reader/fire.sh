# shellcheck shell=dash
# Fires as many kinds of event as it can. Each round leaves the kernel's own text in /out/N.txt, and
# the same events in /out/N.dat. The clock `counter` gives each event a number of its own.

tracing=/sys/kernel/tracing

work() {
  echo a marker >$tracing/trace_marker
  in_guest 1 'cpuid-loop 3; cat /proc/interrupts; ls -R /sys/class/net' &
  ping -c 1 10.0.1.2
  ping -c 1 fd00:1::2
  nc 127.0.0.1 9
  echo datagram | socat - 'UDP6:[::1]:9'
  mkdir /sys/fs/cgroup/fired && sh -c 'echo $$ >/sys/fs/cgroup/fired/cgroup.procs'
  rmdir /sys/fs/cgroup/fired
  ip link add fired type bridge && ip link del fired
  dd if=/dev/zero of=/tmp/file bs=64k count=2 && flock /tmp/file cat /tmp/file /out/absent
  dd if=/dev/zero of=/out/file bs=4k count=1 conv=fsync && rm /out/file
  timeout 0.01 sleep 1
  chrt -f 5 true
  echo 1 >/proc/sys/vm/compact_memory
  echo 3 >/proc/sys/vm/drop_caches
  echo fired >/dev/kmsg
  wait
}

echo counter >$tracing/trace_clock
echo 300 >$tracing/buffer_size_kb
echo 0 >$tracing/options/overwrite
# With true pointers, 6.1 garbles its own text: it loses the first %s of each event.
uname -r | grep -q '^6\.1\.' || echo 0 >$tracing/options/hash-ptr
echo 0 >$tracing/tracing_on
echo 1 >$tracing/events/enable
for round in 1 2 3 4; do
  echo 1 >$tracing/tracing_on
  work >/dev/null 2>&1 || true
  echo 0 >$tracing/tracing_on
  cat $tracing/trace >$round.txt
  trace-cmd extract -k -o $round.dat >/dev/null 2>&1
  cp $round.txt $round.dat /out/
  # The events that filled the buffer make room for rarer ones.
  awk '{ count[$5]++ } END { for (name in count) if (count[name] > 60) print name }' $round.txt |
    sed -n 's/^\([a-z0-9_]*\):$/!\1/p' | while read -r name; do
    echo "$name" >>$tracing/set_event || true
  done
done
