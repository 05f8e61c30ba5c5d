# shellcheck shell=dash
# Recordings of one guest under one load, with and without a planted cause. They go to /out.

# shellcheck source=../../../xtask/src/plants/scripts/plants.sh
. /opt/lab/plants.sh

# load MS: the guest wakes often and reads its disk, for about that long.
load() {
  in_guest 1 "taskset -c 1 cyclictest -q -i 8000 -l $(($1 / 8))" >/dev/null &
  in_guest 1 "taskset -c 1 lab-work disk /dev/vda $(($1 / 10))" >/dev/null
  wait
}

# record NAME WORK FLAG...
record() {
  local name="$1" work="$2"
  shift 2
  /usr/local/bin/taskset -c 0 tracer why vm1 -o "$name.dat" "$@" -- sh -ec ". /tmp/record.sh; $work" >"$name.txt"
}

# A host task with a hostile name takes a busy vCPU's CPU, and then another VM does.
neighbours() {
  load 2400 &
  CULPRIT='=1+<img src=x>' host_task_run >/out/hog.truth
  MS=600 other_vm_run
  wait
}

record_all() {
  settle
  fast_disk_prepare
  start_agent 1
  CULPRIT=tenant-secret MS=600 other_vm_prepare
  load 200
  date +%s >/out/began
  SUDO_UID=1000 record before neighbours --html before.html
  test "$(stat -c %u:%a before.html)" = 1000:600
  date +%s >/out/ended
  record after "load 2000"
  record again "load 4000"
  disk_delay 40
  record disk "timed disk /dev/vda 40"

  spawn watch /usr/local/bin/taskset -c 0 tracer watch --dir /var/incidents
  wait_for grep -q watching watch.log
  for _ in 1 2; do
    /usr/local/bin/taskset -c 1 chrt -f 50 cpu-hog 300
    sleep 2
  done
  wait_for test "$(grep -c cpu-hog watch.log)" -ge 2
  signal watch TERM
  await watch
  tracer incidents --dir /var/incidents --json >/out/incidents.json
  cp -r ./*.dat ./*.html ./*.txt /var/incidents /out/
} >/dev/null

record_swap() {
  settle
  slow_disk_prepare
  record disk "timed disk /dev/vda 20"
  export MS=400
  zram_prepare
  record swap zram_run
  cp ./*.dat /out/
} >/dev/null
