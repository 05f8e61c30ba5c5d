# shellcheck shell=dash
# Single stalls for `tracer watch` to catch, which can follow each other in any order.
# KIND_stall makes one of about $MS milliseconds, after prepare_stalls.

# shellcheck source=plants.sh
. /opt/lab/plants.sh

# Each vCPU of vm1 has a CPU. The first wakes a hundred times a second, and the second not at all.
prepare_stalls() {
  settle
  # In the lab, khugepaged now and then keeps a CPU for 50 ms, which is a stall that nobody planted.
  host_thp never
  one_vcpu && host_disk && add_disk 1 /dev/sda iothread && timed disk /dev/vda 2
  taskset -p 4 "$(io_thread 1)"
  io_thread 1 >/tmp/io-thread
  own_cgroup
  mkfifo /tmp/late
  in_guest 1 'spawn pulse lab-work bursts 0 10'
} >/dev/null

# stall KIND: makes one, and prints its kind and the wall-clock times before and after it.
# shellcheck disable=SC3028 # The shell of busybox has EPOCHREALTIME.
stall() {
  local from="$EPOCHREALTIME"
  "$1_stall" >/dev/null
  echo "$1 $from $EPOCHREALTIME"
}

# hog CPU: a real-time task takes it.
hog() {
  /usr/local/bin/taskset -c "$1" chrt -f 50 "$(named cpu-hog)" "$MS"
}

# brief_vm CPU COMMAND...: a VM called "small", which ends when it has done these.
brief_vm() {
  local cpu="$1"
  shift
  /usr/local/bin/taskset -c "$cpu" tiny-vm -name small vm vcpu=0 "$@" exit
}

host_task_stall() {
  hog 1
}

other_vm_stall() {
  /usr/local/bin/taskset -c 1 chrt -r 50 tiny-vm -name "$CULPRIT" vm vcpu=0 "busy=0:$MS" exit
}

# A new limit begins with a full quota, which a pulse or two use up.
cpu_limit_stall() {
  echo "1000 1000000" >"$(own_cgroup)/cpu.max"
  pause
  echo max >"$(own_cgroup)/cpu.max"
}

monitor_stop_stall() {
  monitor_stop_run
}

signal_stop_stall() {
  signal_stop_run
}

file_stall() {
  echo 1 >/proc/sys/vm/drop_caches
  disk_delay "$MS" && brief_vm 2 file=/dev/sda touch=0:1 && disk_delay 0
}

userfault_stall() {
  brief_vm 2 "handler=$MS" touch=0:1
}

slow_device_stall() {
  brief_vm 2 "device=0:$((MS / 20)):20"
}

# The main loop holds QEMU's global lock while pmemsave opens a FIFO, whose reader is late.
global_lock_stall() {
  in_guest 1 "spawn ports lab-work port $((0x71)) 1000000 5000"
  { echo 'pmemsave 0 1 "/tmp/late"'; pause; cat /tmp/late; } | socat - UNIX-CONNECT:/run/vm1.monitor
  in_guest 1 'signal ports KILL'
}

starved_io_thread_stall() {
  in_guest 1 'spawn reads lab-work disk /dev/vda 1000000'
  sleep 0.2
  hog 2
  in_guest 1 'signal reads KILL'
}
