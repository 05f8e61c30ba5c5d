# shellcheck shell=dash
# The host, resumed: equips every machine, then starts a job for each number on descriptor 3.

mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 out /out
mkdir /run/jobs
date -s "@$(cat /run/control/now)" >/dev/null
ln -s /opt/lab/lib/* /usr/lib/
ln -s /opt/lab/bin/* /usr/local/bin/
# shellcheck source=helpers.sh
. /opt/lab/helpers.sh
for n in $(seq "$GUESTS"); do equip_guest "$n" || { cat "/tmp/vm$n.log"; echo "guest $n is dead" >&3; } & done
wait
echo ready >&3

while read -r job <&3; do
  # Not "&", which would make every program of the job ignore SIGINT.
  [ -z "$job" ] || /usr/local/bin/setsid -f sh /opt/lab/job.sh "$job" </dev/null
done
