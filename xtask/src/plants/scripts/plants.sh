# shellcheck shell=dash
# Causes to plant. PLANT_prepare runs before the recording, if there is one. PLANT_run runs during
# it, for about $MS milliseconds, and prints the nanoseconds that the guest lost by an account that
# is not tracer's. A culprit that can have any name is called $CULPRIT.

# shellcheck source=devices.sh
. /opt/lab/devices.sh
: "${MS:=1500}" "${CULPRIT:=culprit}"

# settle: gives each vCPU of vm1 a CPU, and all else CPU 0. It also fetches the guest's programs.
settle() {
  taskset -a -p 1 "$(cat /run/vm1.pid)"
  taskset -p 2 "$(thread 1 0)"
  taskset -p 4 "$(thread 1 1)"
  in_guest 1 'cd /opt/lab/bin; cat lab-work cpu-hog taskset chrt >/dev/null'
} >/dev/null

now() {
  awk '/^now at/ { print $3; exit }' /proc/timer_list
}

pause() {
  usleep $((MS * 1000))
}

# named PROGRAM: prints the path of a link to it that has the culprit's name.
named() {
  ln -sf "/usr/local/bin/$1" "/tmp/$CULPRIT" && echo "/tmp/$CULPRIT"
}

# busy CPU: keeps that CPU of vm1 busy, with a task called "victim".
busy() {
  in_guest 1 "ln -sf /usr/local/bin/cpu-hog victim
    [ -e /run/busy$1.pid ] || spawn busy$1 /usr/local/bin/taskset -c $1 ./victim"
}

# gain COUNTER COMMAND...: by how much the output of the command COUNTER grows meanwhile.
gain() {
  local counter="$1" before
  shift
  before=$(eval "$counter")
  "$@" >/dev/null
  echo $(($(eval "$counter") - before))
}

# run_delay ID...: how long the scheduler has kept these vCPUs of vm1 waiting.
run_delay() {
  local id sum=0 delay
  for id; do
    read -r _ delay _ <"/proc/$(thread 1 "$id")/schedstat"
    sum=$((sum + delay))
  done
  echo $sum
}

# time_exits NAME EVENT [FILTER]: has the kernel add up the time from each such event to its
# thread's next entry, in a histogram. exit_time NAME prints the sum.
time_exits() {
  local events="/sys/kernel/tracing/instances/$1/events"
  mkdir "${events%/*}"
  echo "s:$1 u64 ns" >>/sys/kernel/tracing/dynamic_events
  echo "hist:keys=common_pid:left_$1=common_timestamp${3:+ if $3}" >"$events/$2/trigger"
  echo "hist:keys=common_pid:took=common_timestamp-\$left_$1:onmatch(${2%/*}.${2#*/}).trace($1,\$took)" \
    >"$events/kvm/kvm_entry/trigger"
  echo "hist:keys=common_pid:vals=ns" >"$events/synthetic/$1/trigger"
}

exit_time() {
  awk '/hitcount:/ { sum += $NF } END { printf "%.0f\n", sum }' \
    "/sys/kernel/tracing/instances/$1/events/synthetic/$1/hist"
}

# time_faults [FILTER]: on arm64, the filter adds other exits.
time_faults() {
  if is_arm; then
    time_exits faults kvm/kvm_exit "esr_ec == 0x24 || esr_ec == 0x20${1:+ || $1}"
  else
    time_exits faults kvm/kvm_exit 'exit_reason == 0x400'
  fi
}

in_faults() {
  gain 'exit_time faults' "$@"
}

# work ARG...: runs lab-work on CPU 0 of vm1.
work() {
  in_guest 1 "taskset -c 0 lab-work $*"
}

# own_cgroup: moves vm1 into the cgroup /$CULPRIT, unless it has one. Prints its directory.
own_cgroup() {
  if grep -qx 0::/ "/proc/$(cat /run/vm1.pid)/cgroup"; then
    echo +cpu +memory >/sys/fs/cgroup/cgroup.subtree_control
    mkdir "/sys/fs/cgroup/$CULPRIT"
    cat /run/vm1.pid >"/sys/fs/cgroup/$CULPRIT/cgroup.procs"
  fi
  echo "/sys/fs/cgroup$(cut -d: -f3 "/proc/$(cat /run/vm1.pid)/cgroup")"
}

# watch_pressure: has the kernel add up the stalls of vCPU 0 for memory. memory_pressure prints the sum.
watch_pressure() {
  mkdir "$(own_cgroup)/vcpu"
  echo threaded >"$(own_cgroup)/vcpu/cgroup.type"
  thread 1 0 >"$(own_cgroup)/vcpu/cgroup.threads"
}

memory_pressure() {
  sed -n 's/^some.*total=\(.*\)/\1000/p' "$(own_cgroup)/vcpu/memory.pressure"
}

# data NAME KIB: a file of zeros in vm1, on pages of 4 KiB that the guest has not used before.
data() {
  host_thp never
  in_guest 1 "[ -e used ] || taskset -c 0 dd if=/dev/zero of=used bs=1M count=40
    taskset -c 0 dd if=/dev/zero of=$1 bs=4k count=$(($2 / 4))" >/dev/null
}

# ready NAME: waits until a spawned lab-work has set itself up. begin NAME: lets it work, and prints
# its result. Both are scripts, for the host or a guest.
ready() {
  echo "wait_for grep -q ready /tmp/$1.log"
}

begin() {
  echo ": >/tmp/start; usleep $((MS * 1000)); wait_for grep -q '^[0-9]' /tmp/$1.log; tail -n 1 /tmp/$1.log"
}

# Nothing is wrong.

idle_run() {
  pause
}

working_prepare() {
  busy 0 && busy 1
}

working_run() {
  pause
}

fast_disk_prepare() {
  host_disk && add_disk 1 /dev/sda iothread && add_net 1 && timed disk /dev/vda 20
}

fast_disk_run() {
  timed disk /dev/vda $((MS / 4)) && timed ping 10.1.1.1 $((MS / 8)) 1000
}

# innocent_load: a task on CPU 0 that runs into its own limit, and one that keeps faulting.
innocent_load() {
  echo +cpu +memory >/sys/fs/cgroup/cgroup.subtree_control
  mkdir /sys/fs/cgroup/innocent
  echo "10000 50000" >/sys/fs/cgroup/innocent/cpu.max
  spawn innocent /usr/local/bin/taskset -c 0 sh -c \
    'echo $$ >/sys/fs/cgroup/innocent/cgroup.procs; while :; do lab-work alloc 2048; done'
}

# The CPU.

host_task_prepare() {
  busy 0
}

host_task_run() {
  gain "run_delay 0" /usr/local/bin/taskset -c 1 "$(named cpu-hog)" "$MS"
}

other_vm_prepare() {
  busy 0
  spawn other /usr/local/bin/taskset -c 1 tiny-vm -name "$CULPRIT" vm vcpu=0 wait=/tmp/other.go "busy=0:$MS"
  wait_for grep -q waiting /tmp/other.log
}

other_vm_run() {
  gain "run_delay 0" sh -c ": >/tmp/other.go; usleep $((MS * 1000 + 100000))"
}

own_vm_prepare() {
  busy 0 && busy 1
}

share_a_cpu() {
  taskset -p 2 "$(thread 1 1)" && pause && taskset -p 4 "$(thread 1 1)"
}

own_vm_run() {
  gain "run_delay 0 1" share_a_cpu
}

cpu_limit_prepare() {
  busy 0 && own_cgroup >/dev/null
}

under_a_limit() {
  echo "30000 100000" >"$(own_cgroup)/cpu.max" && pause && echo max >"$(own_cgroup)/cpu.max"
}

cpu_limit_run() {
  gain "run_delay 0 1" under_a_limit
}

host_timers_prepare() {
  busy 0
  [ -p /tmp/start ] || mkfifo /tmp/start
  spawn timers chrt -f 50 /usr/local/bin/taskset -c 1 lab-work timers "$MS"
  eval "$(ready timers)"
}

host_timers_run() {
  eval "$(begin timers)"
}

ipis_prepare() {
  busy 0
  # Linux 6.1 and arm64 report an exit only after the handler of its interrupt.
  case $(uname -r) in
  *arm64*) time_exits ipis irq/irq_handler_entry "name == \"IPI\" && common_pid == $(thread 1 0)" ;;
  6.1.*) time_exits ipis irq_vectors/call_function_single_entry "common_pid == $(thread 1 0)" ;;
  *)
    time_exits ipis kvm/kvm_exit 'exit_reason == 0x60 && vcpu_id == 0'
    time_exits ticks irq_vectors/local_timer_entry "common_pid == $(thread 1 0)"
    ;;
  esac
}

# An exit for the host's own timer has the same reason.
time_in_ipis() {
  local ticks=0
  [ ! -e /sys/kernel/tracing/instances/ticks ] || ticks=$(exit_time ticks)
  echo $(($(exit_time ipis) - ticks))
}

ipis_run() {
  gain time_in_ipis "$(named lab-work)" ipis 1 "$MS"
}

# A pause.

monitor_stop_run() {
  local stopped
  monitor 1 stop
  stopped=$(now)
  pause
  monitor 1 cont
  echo $(($(now) - stopped))
}

signal_stop_run() {
  gain now sh -c "kill -STOP $(cat /run/vm1.pid); usleep $((MS * 1000)); kill -CONT $(cat /run/vm1.pid)"
}

# Memory.

first_touch_prepare() {
  data none 4 && time_faults
}

first_touch_run() {
  in_faults work alloc $((MS * 16))
}

zram_prepare() {
  data swapped $((MS * 6)) && host_swap /dev/zram0 && page_out 1 swapped && time_faults
}

zram_run() {
  in_faults work read swapped
}

swap_disk_prepare() {
  host_thp never
  in_guest 1 "head -c $((MS * 4096 / 15)) /dev/urandom >on-disk"
  host_swap /dev/sda && page_out 1 on-disk && disk_delay 12
}

swap_disk_run() {
  work read on-disk
}

# small_vm COMMAND...: a VM of its own, called $CULPRIT, whose last command waits for small_vm_run.
# On arm64 it then ends, since a write to a device stands for its halt, and would stay unanswered.
small_vm() {
  local last=''
  ! is_arm || last='exit'
  spawn small /usr/local/bin/taskset -c 1 tiny-vm -name small vm vcpu=0 "$1" wait=/tmp/small.go "$2" $last
  wait_for grep -q waiting /tmp/small.log
}

small_vm_run() {
  : >/tmp/small.go
  pause
  wait_for grep -q took /tmp/small.log
  sed -n 's/^took //p' /tmp/small.log
}

file_prepare() {
  host_disk && disk_delay 12 && small_vm file=/dev/sda "touch=0:$((MS / 12))"
}

file_run() {
  small_vm_run
}

userfault_prepare() {
  small_vm handler=12 "touch=0:$((MS / 12))"
}

userfault_run() {
  small_vm_run
}

memory_limit_prepare() {
  data none 4 && watch_pressure
}

over_the_limit() {
  echo $(($(cat "$(own_cgroup)/memory.current") + 1048576)) >"$(own_cgroup)/memory.high"
  # The first MiB or two are pages that the guest has just freed, and that the host already has.
  work alloc 5120 &
  pause
  echo max >"$(own_cgroup)/memory.high"
  wait
}

memory_limit_run() {
  gain memory_pressure over_the_limit
}

# The host has no free memory beyond its reserve, and kswapd gets no time to make any. Only a
# file's pages can go to swap.
reclaim_prepare() {
  data none 4
  host_swap /dev/zram0 deflate
  echo 0 >"$(own_cgroup)/memory.swap.max"
  watch_pressure
  head -c 500000 /dev/urandom | xxd -p >/tmp/page
  for _ in $(seq 60); do cat /tmp/page; done >/tmp/ballast
  mkdir /sys/fs/cgroup/kswapd
  echo "1000 1000000" >/sys/fs/cgroup/kswapd/cpu.max
  pidof kswapd0 >/sys/fs/cgroup/kswapd/cgroup.procs
}

without_free_memory() {
  until [ -e /tmp/allocated ]; do
    awk '/^MemFree/ { print $2 - 200 }' /proc/meminfo >/proc/sys/vm/min_free_kbytes
    sleep 0.02
  done &
  work alloc $((MS * 8))
  : >/tmp/allocated
  wait
  echo 65536 >/proc/sys/vm/min_free_kbytes
}

reclaim_run() {
  gain memory_pressure without_free_memory
}

ksm_prepare() {
  local ksm=/sys/kernel/mm/ksm
  data merged $((MS * 10))
  echo 5000 >$ksm/pages_to_scan
  [ ! -e $ksm/smart_scan ] || echo 0 >$ksm/smart_scan
  echo 1 >$ksm/run
  wait_for sh -c "[ \$(cat $ksm/full_scans) -ge 3 ] && [ \$(cat $ksm/pages_volatile) -lt 500 ]"
  echo 0 >$ksm/run
  work read merged
  time_faults
}

ksm_run() {
  in_faults work write merged
}

# The memory is on the node of CPU 1, and the vCPU moves to the other.
numa_prepare() {
  # A vCPU scans the memory after a tick. On arm64 that is a third of the whole cost.
  data remote $((MS * 12)) && time_faults 'ret == 0'
  echo 100 >/sys/kernel/debug/sched/numa_balancing/scan_period_min_ms
  echo 1024 >/sys/kernel/debug/sched/numa_balancing/scan_size_mb
  in_guest 1 "spawn toucher /usr/local/bin/taskset -c 0 lab-work write remote 1000000"
  taskset -p 2 "$(thread 1 1)" && taskset -p 4 "$(thread 1 0)"
} >/dev/null

balance() {
  echo 1 >/proc/sys/kernel/numa_balancing
  pause && pause
  echo 0 >/proc/sys/kernel/numa_balancing
}

numa_run() {
  in_faults balance
}

# QEMU does not migrate a guest that has the lab's files mounted. The copies need the room of "used".
dirty_log_prepare() {
  data logged $((MS * 24)) && time_faults
  in_guest 1 "set -e; rm used; cd /opt; mkdir -p copy/bin; cp -a lab/lib copy/
    for name in tracer lab-work taskset setsid wait-listening; do cp lab/bin/\$name copy/bin/; done
    umount lab; mv copy/* lab/"
  monitor 1 migrate_set_parameter max-bandwidth 10K
}

dirty_log_run() {
  monitor 1 'migrate -d "exec:cat >/dev/null"'
  sleep 0.5
  in_faults work write logged
}

# The VMM, and exits.

# The main loop holds QEMU's global lock while pmemsave opens a FIFO, whose reader is late.
global_lock_run() {
  mkfifo /tmp/late
  until [ -e /tmp/unlocked ]; do
    echo 'pmemsave 0 1 "/tmp/late"'
    sleep 0.1
    cat /tmp/late >/dev/null
    sleep 0.02
  done | socat - UNIX-CONNECT:/run/vm1.monitor >/dev/null &
  work port $((0x71)) $((MS / 10)) 2000
  : >/tmp/unlocked
  wait
}

slow_device_prepare() {
  small_vm vcpu=1 "device=0:$((MS / 20)):20"
}

slow_device_run() {
  small_vm_run
}

storm_prepare() {
  time_exits ports kvm/kvm_exit 'exit_reason == 0x7b'
}

# The tasks of a plant that follows are held meanwhile. Sharing a CPU with them would be another cause.
storm_run() {
  # shellcheck disable=SC2016 # The guest expands this.
  local tasks='$(cat /run/busy?.pid /run/toucher.pid 2>/dev/null)'
  in_guest 1 "for pid in $tasks; do kill -STOP \$pid; done"
  gain 'exit_time ports' work port $((0x71)) $((MS * 4)) 0
  in_guest 1 "for pid in $tasks; do kill -CONT \$pid; done"
}

# Disks and networks. The guest's own time for each request stays in /tmp/times.

timed() {
  work "$@" >/tmp/times
}

slow_disk_prepare() {
  host_disk && add_disk 1 /dev/sda iothread && timed disk /dev/vda 20 && disk_delay 20
}

slow_disk_run() {
  # shellcheck disable=SC2016 # This is for awk.
  gain 'awk '\''{ print $4 "000000" }'\'' /sys/block/sda/stat' timed disk /dev/vda $((MS / 22))
}

io_limit_prepare() {
  host_disk && add_disk 1 /dev/sda iothread && own_cgroup && timed disk /dev/vda 20
  echo +io >/sys/fs/cgroup/cgroup.subtree_control
}

# What the requests took beyond the fastest one's time.
io_limit_run() {
  echo "8:0 rbps=$((4096 * 50))" >"$(own_cgroup)/io.max"
  timed disk /dev/vda $((MS / 20))
  sort -nk 2 /tmp/times | awk 'NR == 1 { least = $2 } { sum += $2 - least } END { printf "%.0f\n", sum }'
}

# one_vcpu: leaves the host's CPU 2 without work.
one_vcpu() {
  in_guest 1 'echo 0 >/sys/devices/system/cpu/cpu1/online'
}

# starve THREAD COMMAND...: puts that thread on CPU 2, which a real-time task keeps taking for 20 ms.
starve() {
  local starved="$1"
  shift
  taskset -p 4 "$starved" >/dev/null
  spawn bursts chrt -f 50 /usr/local/bin/taskset -c 2 "$(named lab-work)" bursts 20 8
  gain "cut -d' ' -f2 /proc/$starved/schedstat" "$@"
  signal bursts KILL
}

starved_io_thread_prepare() {
  one_vcpu && host_disk && add_disk 1 /dev/sda iothread && timed disk /dev/vda 20
}

starved_io_thread_run() {
  starve "$(io_thread 1)" timed disk /dev/vda $((MS / 6))
}

starved_main_loop_prepare() {
  one_vcpu && host_disk && add_disk 1 /dev/sda && timed disk /dev/vda 20
}

starved_main_loop_run() {
  starve "$(cat /run/vm1.pid)" timed disk /dev/vda $((MS / 6))
}

starved_vhost_prepare() {
  one_vcpu && add_net 1 && timed ping 10.1.1.1 20 0
}

starved_vhost_run() {
  starve "$(vhost_workers | tail -n 1)" timed ping 10.1.1.1 $((MS / 8)) 0
}

# The guest.

guest_task_prepare() {
  busy 1
  in_guest 1 "ln -s /usr/local/bin/cpu-hog $CULPRIT"
}

guest_task_run() {
  # shellcheck disable=SC2016 # The guest expands these.
  in_guest 1 'delay() { cut -d" " -f2 "/proc/$(cat /run/busy1.pid)/schedstat"; }; before=$(delay)
    '"taskset -c 1 chrt -f 50 ./$CULPRIT $MS"'; sleep 0.1; echo $(($(delay) - before))'
}

guest_timers_prepare() {
  busy 1
  in_guest 1 "mkfifo /tmp/start
    spawn timers /usr/local/bin/taskset -c 1 chrt -f 50 lab-work timers $MS; $(ready timers)"
}

guest_timers_run() {
  in_guest 1 "$(begin timers)"
}

# Both vCPUs want one spinlock all the time, and a host task keeps taking the CPU of the second.
lock_holder_prepare() {
  in_guest 1 "mkfifo /tmp/start /tmp/shared
    for cpu in 0 1; do spawn lock\$cpu /usr/local/bin/taskset -c \$cpu lab-work contend /tmp/shared $((MS * 3 / 2)); done
    $(ready lock0); $(ready lock1)"
}

lock_holder_run() {
  local _
  for _ in $(seq $((MS / 300))); do
    sleep 0.1
    chrt -f 50 /usr/local/bin/taskset -c 2 "$(named cpu-hog)" 300
  done &
  in_guest 1 "$(begin lock0)"
  wait
}
