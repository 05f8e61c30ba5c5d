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

# A busy vCPU may use a fifth of its CPU. That CPU is otherwise idle at first, and then busy.
throttled() {
  local group=/sys/fs/cgroup/limited
  busy 1
  echo +cpu >/sys/fs/cgroup/cgroup.subtree_control
  mkdir $group
  cat /run/vm1.pid >$group/cgroup.procs
  mkdir $group/vcpu
  echo threaded >$group/vcpu/cgroup.type
  echo +cpu >$group/cgroup.subtree_control
  thread 1 0 >$group/vcpu/cgroup.threads
  record throttled --kvm
  cat /run/vm1.pid >/sys/fs/cgroup/cgroup.procs
  rest 1
}

throttled_work() {
  local group=/sys/fs/cgroup/limited/vcpu
  echo "20000 100000" >$group/cpu.max
  sleep 1
  taskset -c 1 cpu-hog 1000
  echo max >$group/cpu.max
  sed -n 's/^throttled_usec //p' $group/cpu.stat >/out/throttled.truth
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
