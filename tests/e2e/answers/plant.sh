# shellcheck shell=dash
# Causes to plant. Each function makes one recording in /out, and keeps there what an independent
# source measured.

# shellcheck source=../../../xtask/src/lab/scripts/helpers.sh
. /opt/lab/helpers.sh

# thread N ID: the host thread of a vCPU of guest N, by KVM's own account.
thread() {
  cat /sys/kernel/debug/kvm/"$(cat "/run/vm$1.pid")"-*/"vcpu$2/pid"
}

# pin N: puts its vCPU 0 on CPU 1, and its vCPU 1 on CPU 2.
pin() {
  taskset -p 2 "$(thread "$1" 0)" && taskset -p 4 "$(thread "$1" 1)"
} >/dev/null

# busy N: keeps CPU 0 of guest N busy until "rest N".
busy() {
  in_guest "$1" "spawn hog taskset -c 0 cpu-hog"
}

rest() {
  in_guest "$1" "signal hog KILL"
}

# record NAME FLAG...: records while NAME_work runs. The recorder keeps off the vCPUs' CPUs.
record() {
  local name="$1"
  shift
  timeout 100 /usr/local/bin/taskset -c 0 tracer record -o "$name.dat" -b 8000 "$@" \
    sh -ec ". /tmp/plant.sh; ${name}_work" >&2
  cp "$name"*.dat /out/
}

run_delay() {
  local delay
  read -r _ delay _ <"/proc/$1/schedstat"
  echo "$delay"
}

# A host task spins on the CPU of a busy vCPU.
noisy() {
  busy 1 && record noisy --kvm && rest 1
}

noisy_work() {
  local tid before
  tid=$(thread 1 0)
  before=$(run_delay "$tid")
  taskset -c 1 cpu-hog 2000
  echo "$tid $(($(run_delay "$tid") - before))" >/out/noisy.truth
}

# cgroup PATH: makes a cgroup that has the CPU controller.
cgroup() {
  echo +cpu >/sys/fs/cgroup/cgroup.subtree_control
  mkdir "/sys/fs/cgroup/$1"
}

# within PATH COMMAND...: runs it in that cgroup, on CPU 1.
within() {
  local group="$1"
  shift
  sh -c 'echo $$ >"/sys/fs/cgroup/$0/cgroup.procs"; exec taskset -c 1 "$@"' "$group" "$@"
}

# cpu_stat PATH COUNTER
cpu_stat() {
  sed -n "s/^$2 //p" "/sys/fs/cgroup/$1/cpu.stat"
}

# A busy vCPU may use a fifth of its CPU, by the limit of the cgroup above its own. That CPU is
# otherwise idle at first, and then busy.
throttled() {
  local group=/sys/fs/cgroup/limited below
  busy 1
  cgroup limited
  cat /run/vm1.pid >$group/cgroup.procs
  for below in vcpus vcpus/0; do
    mkdir $group/$below
    echo threaded >$group/$below/cgroup.type
    echo +cpu >$group/$below/../cgroup.subtree_control
  done
  thread 1 0 >$group/vcpus/0/cgroup.threads
  record throttled --kvm
  cat /run/vm1.pid >/sys/fs/cgroup/cgroup.procs
  rest 1
}

throttled_work() {
  echo "20000 100000" >/sys/fs/cgroup/limited/vcpus/cpu.max
  sleep 1
  taskset -c 1 cpu-hog 1000
  echo max >/sys/fs/cgroup/limited/vcpus/cpu.max
  cpu_stat limited/vcpus throttled_usec >/out/throttled.truth
}

# The vCPU has no limit. It waits behind a task of a great weight, while the timer of another cgroup,
# which has one, fires every 10 ms.
unlimited() {
  cgroup heavy && echo 1500 >/sys/fs/cgroup/heavy/cpu.weight
  cgroup stranger && echo "1000 10000" >/sys/fs/cgroup/stranger/cpu.max
  busy 1 && record unlimited --kvm && rest 1
}

unlimited_work() {
  within stranger cpu-hog 1500 &
  within heavy cpu-hog 1500
  wait
  cpu_stat heavy usage_usec >/out/unlimited.truth
}

# A cgroup that exists only for a while runs many short tasks.
short_lived() {
  busy 1 && record short_lived --kvm && rest 1
}

short_lived_work() {
  cgroup build
  within build sh -c 'for _ in $(seq 30); do cpu-hog 40; done'
  cpu_stat build usage_usec >/out/short_lived.truth
  rmdir /sys/fs/cgroup/build
}

# A busy vCPU is a real-time task. Before Linux 6.12 it is throttled even if its CPU then idles.
# Later it is only for another task's sake.
realtime() {
  busy 1
  record realtime --kvm
  rest 1
}

realtime_work() {
  local tid before
  tid=$(thread 1 0)
  chrt -f -p 10 "$tid" >/dev/null
  before=$(run_delay "$tid")
  sleep 2.1
  spawn lesser /usr/local/bin/taskset -c 1 cpu-hog
  sleep 2.1
  run_delay "$tid" | { read -r after && echo $((after - before)); } >/out/realtime.truth
  signal lesser KILL
  chrt -o -p 0 "$tid" >/dev/null
}

# hold NAME PAUSE RESUME: holds the VM for half a second, and adds the longest that it can have been.
hold() {
  local start end
  read -r start _ </proc/uptime
  eval "$2"
  sleep 0.5
  eval "$3"
  read -r end _ </proc/uptime
  echo "$((${end%.*}${end#*.} - ${start%.*}${start#*.} + 1))0" >>"/out/$1.truth"
  sleep 0.2
}

# The VM is paused by its monitor, a signal and a freezer, and then one vCPU by a debugger.
paused() {
  mkdir /sys/fs/cgroup/cold
  cat /run/vm1.pid >/sys/fs/cgroup/cold/cgroup.procs
  record paused -A vm1
  cat /run/vm1.pid >/sys/fs/cgroup/cgroup.procs
  monitor 1 stop
  record still --kvm
  monitor 1 cont
}

# Each thread stops by itself, and under emulation one can be late by a third of a second.
has_stopped() {
  grep -q '^State:.T' "/proc/$(thread 1 0)/status" && grep -q '^State:.T' "/proc/$(thread 1 1)/status"
}

# shellcheck disable=SC2016 # hold evaluates them.
paused_work() {
  in_guest 1 "spawn due cyclictest -q -p 50 -a 1 --mainaffinity=0 -i 10000 --default-system"
  sleep 1
  hold paused "monitor 1 stop" "monitor 1 cont"
  hold paused 'kill -STOP $(cat /run/vm1.pid); wait_for has_stopped' 'kill -CONT $(cat /run/vm1.pid)'
  hold paused "echo 1 >/sys/fs/cgroup/cold/cgroup.freeze" "echo 0 >/sys/fs/cgroup/cold/cgroup.freeze"
  hold paused 'spawn debugger strace -p $(thread 1 1) -e trace=ioctl -e inject=ioctl:delay_enter=60s
    wait_for grep -q KVM_RUN /tmp/debugger.log' "signal debugger KILL"
  in_guest 1 "signal due INT; await due"
}

still_work() {
  sleep 0.3
}

# The freezer of cgroup version 1.
frozen() {
  mkdir /tmp/freezer && mount -t cgroup -o freezer cgroup /tmp/freezer
  mkdir /tmp/freezer/cold
  cat /run/vm1.pid >/tmp/freezer/cold/cgroup.procs
  record frozen --kvm
}

frozen_work() {
  local state=/tmp/freezer/cold/freezer.state
  hold frozen "echo FROZEN >$state" "echo THAWED >$state"
}

# Two VMs of one name start and end, and a third is still there at the end.
passing() {
  record passing --kvm
  signal stays KILL
}

passing_work() {
  tiny-vm -name Übung vm vcpu=0 storm=0:80 exit
  tiny-vm -name Übung vm vcpu=0 storm=0:80 exit
  spawn stays tiny-vm -name stays vm vcpus=2 wait=/tmp/never
  wait_for grep -q waiting /tmp/stays.log
}

# A second VM is busy on the CPU of the first one's vCPU 0, whose vCPU 1 runs cpuid 1000 times.
neighbour() {
  busy 1 && busy 2 && record neighbour -A vm1 -A vm2 && rest 1
  in_guest 2 "cat /run/hog.pid" >/out/neighbour.truth
  rest 2
}

neighbour_work() {
  in_guest 1 "taskset -c 1 cpuid-loop 1000"
  sleep 1
}

# while_due NAME COMMAND...: runs it while cyclictest is due every 4 ms on CPU 1 of guest 1.
# An emulated cycle takes much of that time, and a cause that begins within one delays no wake-up.
# So it is planted many times.
while_due() {
  local name="$1"
  shift
  in_guest 1 "spawn due cyclictest -q -p 50 -a 1 --mainaffinity=0 -i 4000 --default-system
    has_thread() { [ \$(ls /proc/\$(cat /run/due.pid)/task | wc -l) -gt 1 ]; }
    wait_for has_thread"
  for _ in $(seq 12); do
    sleep 0.1
    "$@"
  done
  sleep 0.1
  in_guest 1 "signal due INT; await due; cat due.log" >"/out/$name.truth"
}

# A real-time host task takes the CPU of that vCPU for 50 ms.
blocked() {
  record blocked -A vm1
}

blocked_work() {
  while_due blocked chrt -f 90 taskset -c 2 cpu-hog 50
}

# A guest task of a higher priority does the same.
outranked() {
  record outranked -A vm1
}

outranked_work() {
  while_due outranked in_guest 1 "chrt -f 90 taskset -c 1 cpu-hog 50"
}

# stock NAME CLOCK: trace-cmd on both sides. With x86-tsc it syncs by kvm, and otherwise by ptp.
stock() {
  knowing_vm1 timeout 200 trace-cmd record --notimeout -o "$1.dat" -b 8000 -C "$2" \
    -e kvm -e sched -A vm1@3 -e sched sh -ec ". /tmp/plant.sh; stock_work" >&2
  cp "$1"*.dat /out/
}

stock_work() {
  in_guest 1 "cyclictest -q -t 2 -a -i 5000 -l 100 >/dev/null; cpuid-loop 1000"
}
