//! `tracer io`: each request agrees with the guest's own timing, and a planted delay is in its step.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::lab::{Kernel, Lab};
use xtask::plants;

use crate::harness::Case;

const BOTH: &[Kernel] = &[Kernel::V6_12, Kernel::V6_1];
const MILLISECOND: f64 = 1e6;
const PLANTED: f64 = 20.0 * MILLISECOND;
/// The first sector of the slow half of `partly_slow_disk`.
const FAR: u64 = 65536;

macro_rules! slow_disks {
    ($($name:ident: $bus:literal $thread:literal $aio:literal)*) => {
        [$(Case::lab(stringify!($name), |lab| slow_disk(lab, $bus, $thread, $aio))),*]
    };
}

pub(crate) fn cases() -> Vec<Case> {
    let [quick, others @ ..] = slow_disks!(
        blk_native: "blk" "iothread" "native"
        blk_threads: "blk" "" "threads"
        blk_io_uring: "blk" "iothread" "io_uring"
        scsi_native: "scsi" "" "native"
        scsi_threads: "scsi" "iothread" "threads"
    );
    let slow = [
        Case::lab("qcow2_on_a_file_system", qcow2_on_a_file_system),
        Case::lab("io_max", io_max),
        Case::lab("starved_io_thread", |lab| starved_disk(lab, "starved_io_thread", "I/O thread")),
        Case::lab("starved_main_loop", |lab| starved_disk(lab, "starved_main_loop", "main loop")),
        Case::lab("net_in_qemu", |lab| starved_card(lab, "off", "cat /run/vm1.pid")),
        Case::lab("vhost_net", |lab| starved_card(lab, "on", "vhost_workers | tail -n 1")),
        Case::lab("several_queues", several_queues),
        Case::lab("drops", drops),
        Case::lab("deep_queue", |lab| deep_queue(lab, "native", 0)),
        Case::lab("deep_queue_with_other_sectors", |lab| deep_queue(lab, "threads", 8)),
        Case::lab("network_storage", network_storage),
        Case::lab("stuck_main_loop", stuck_main_loop),
        Case::lab("blkio_throttle", blkio_throttle),
    ];
    let slow = others.into_iter().chain(slow).map(|case| case.kernels(BOTH).full());
    let peers = Case::lab("stock_peers", stock_peers).full();
    let user = Case::lab("vhost_user", vhost_user).full();
    [quick.all_kernels(), peers, user].into_iter().chain(slow).collect()
}

/// What `tracer io` and the guest's own program say of one run.
struct Run {
    text: String,
    /// With each request of that program.
    answer: Value,
    /// From the host's file alone.
    host_answer: Value,
    /// By sector, or by the number of a ping.
    times: BTreeMap<u64, f64>,
}

fn prepare(lab: &Lab, script: &str) -> Result<()> {
    plants::install(lab)?;
    lab.add_storage_tools()?;
    lab.run(&format!(". /opt/lab/plants.sh; settle; {script}; start_agent 1")).map(drop)
}

fn ask(lab: &Lab, command: &str) -> Result<Value> {
    Ok(serde_json::from_str(&lab.native.run(&format!("tracer {command} --json"))?)?)
}

fn record(lab: &Lab, script: &str) -> Result<Run> {
    let times = lab.run(&format!(
        "taskset -c 0 tracer record --io -b 8000 -A vm1 sh -ec '. /opt/lab/plants.sh; {script}' >&2
         mkdir -p /out/alone; cp trace*.dat /out/; cp trace.dat /out/alone/; cat /tmp/times"
    ))?;
    let parse = |line: &str| {
        let (key, time) = line.split_once(' ')?;
        key.parse().ok().zip(time.parse().ok())
    };
    Ok(Run {
        text: lab.native.run("tracer io")?,
        answer: ask(lab, "io --task lab-work --worst 1000")?,
        host_answer: ask(lab, "io alone/trace.dat --worst 1000")?,
        times: times.lines().map(parse).collect::<Option<_>>().context(times.clone())?,
    })
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

fn is_near(value: f64, truth: f64) -> bool {
    (value / truth - 1.0).abs() <= 0.1
}

fn steps<'a>(request: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    list(&request["steps"]).iter().filter(move |step| step["step"] == kind)
}

fn time_in(request: &Value, kind: &str) -> f64 {
    steps(request, kind).map(|step| number(&step["ns"])).sum()
}

/// The steps of this kind that are long enough to hold the planted delay.
fn long_steps<'a>(answer: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    let all = list(&answer["worst"]).iter().flat_map(move |request| steps(request, kind));
    all.filter(|step| number(&step["ns"]) >= PLANTED * 0.75)
}

fn row<'a>(answer: &'a Value, (field, value): (&str, &str), direction: Option<&str>) -> &'a Value {
    let is_it = |row: &&Value| row[field] == value && row["direction"].as_str() == direction;
    list(&answer["devices"]).iter().find(is_it).unwrap_or(&Value::Null)
}

impl Run {
    fn requests(&self) -> &[Value] {
        list(&self.answer["worst"])
    }

    fn time_of(&self, request: &Value) -> f64 {
        request["sector"].as_u64().and_then(|key| self.times.get(&key)).map_or(f64::NAN, |&t| t)
    }

    /// Each is a request's time, and the guest's own for it. That also has the system call, which
    /// takes a fifth of a millisecond in the lab, and whatever preempts it.
    fn check_totals(&self, pairs: impl Iterator<Item = (f64, f64)>) -> Result<()> {
        let pairs: Vec<_> = pairs.collect();
        let slow: Vec<_> = pairs.iter().filter(|pair| pair.1 >= PLANTED).collect();
        let near = slow.iter().filter(|pair| is_near(pair.0, pair.1)).count();
        ensure!(
            pairs.len() == self.times.len(),
            "{} of {}\n{}",
            pairs.len(),
            self.times.len(),
            self.text
        );
        ensure!(pairs.iter().all(|pair| pair.0 <= pair.1), "too long: {pairs:?}\n{}", self.text);
        ensure!(near > 0 && near * 10 >= slow.len() * 8, "{slow:?}\n{}", self.text);
        for request in self.requests() {
            let sum: f64 = list(&request["steps"]).iter().map(|step| number(&step["ns"])).sum();
            ensure!(sum == number(&request["ns"]), "the steps do not add up: {request}");
        }
        ensure!(self.text.lines().all(|line| line.chars().count() <= 100), "{}", self.text);
        Ok(())
    }

    fn check_disk_totals(&self) -> Result<()> {
        self.check_totals(self.requests().iter().map(|one| (number(&one["ns"]), self.time_of(one))))
    }

    /// With the guest's file and without, and with this in each step's text.
    fn check_planted(&self, kind: &str, words: &str) -> Result<()> {
        for answer in [&self.answer, &self.host_answer] {
            let named =
                long_steps(answer, kind).filter(|step| step["text"].to_string().contains(words));
            let found = median(named.map(|step| number(&step["ns"])));
            ensure!(is_near(found, PLANTED), "{found} ns in {kind} with {words}\n{}", self.text);
        }
        Ok(())
    }
}

fn slow_disk(lab: &Lab, bus: &str, thread: &str, aio: &str) -> Result<()> {
    let disk = if bus == "scsi" { "sda" } else { "vda" };
    prepare(
        lab,
        &format!(
            "host_disk; BUS={bus} DRIVE=format=raw,cache=none,aio={aio} add_disk 1 /dev/sda {thread}
             timed disk /dev/{disk} 5; disk_delay 20"
        ),
    )?;
    let run = record(lab, &format!("timed disk /dev/{disk} 40"))?;
    run.check_disk_totals()?;
    run.check_planted("host_disk", "sda")?;
    let (own, from_host) = (
        row(&run.answer, ("device", disk), None),
        row(&run.host_answer, ("host_device", "sda"), None),
    );
    ensure!(own["host_device"] == "sda" && own["statistical"] == 0, "{}", run.text);
    ensure!(own["count"] == 40 && from_host["count"] == 40, "{from_host}\n{}", run.text);
    for request in run.requests() {
        ensure!(request["host_sector"] == request["sector"], "{request}");
        for kind in ["guest_queue", "doorbell", "interrupt", "completion"] {
            ensure!(time_in(request, kind) > 0.0, "no {kind}: {request}");
        }
    }
    let reader = &run.requests()[0]["task"]["pid"];
    let first = &ask(lab, &format!("why -i trace.dat --task {reader}"))?["findings"][0];
    ensure!(
        first["cause"] == "disk.device" && is_near(number(&first["ns"]), 40.0 * PLANTED),
        "{first}"
    );
    Ok(())
}

fn qcow2_on_a_file_system(lab: &Lab) -> Result<()> {
    prepare(
        lab,
        "host_disk; disk_image /dev/sda
         DRIVE=format=qcow2,cache=writeback,aio=threads add_disk 1 /mnt/disk.qcow2; disk_delay 20",
    )?;
    let uncached = record(lab, "timed disk /dev/vda 30")?;
    uncached.check_disk_totals()?;
    uncached.check_planted("host_disk", "sda")?;

    let cached = record(lab, "timed disk /dev/vda 30")?;
    ensure!(row(&cached.answer, ("device", "vda"), None)["count"] == 30, "{}", cached.text);
    let is_in_vmm = |one: &Value| time_in(one, "host_disk") == 0.0 && time_in(one, "backend") > 0.0;
    ensure!(cached.requests().iter().all(is_in_vmm), "{}", cached.text);
    let from_host = list(&cached.host_answer["devices"]);
    ensure!(
        from_host.iter().any(|row| row["kind"] == "disk" && row["count"] == 30),
        "{from_host:?}"
    );

    let flushed = record(lab, "timed disk /dev/vda 12 flush")?;
    let flushes: Vec<_> =
        flushed.requests().iter().filter(|one| one["operation"] == "flush").collect();
    let total = median(flushes.iter().map(|one| number(&one["ns"])));
    let on_disk =
        median(flushes.iter().map(|one| time_in(one, "host_disk") + time_in(one, "host_queue")));
    ensure!(
        flushes.len() == 12 && is_near(total, median(flushed.times.values().copied())),
        "{:?}\n{}",
        flushed.times,
        flushed.text
    );
    ensure!(on_disk >= PLANTED && on_disk >= total * 0.7, "{}", flushed.text);
    Ok(())
}

/// The kernel lets requests through in slices of 100 ms, so the guest's own times are the truth.
fn io_max(lab: &Lab) -> Result<()> {
    prepare(lab, "io_limit_prepare")?;
    let run = record(lab, "io_limit_run")?;
    run.check_disk_totals()?;
    let usual = median(run.times.values().copied());
    let held = run.requests().iter().filter(|one| run.time_of(one) >= PLANTED);
    let share = median(held.map(|one| time_in(one, "limit") / (run.time_of(one) - usual)));
    ensure!(
        is_near(share, 1.0) && run.text.contains("the limit of /culprit on sda"),
        "{}",
        run.text
    );
    Ok(())
}

fn starved_disk(lab: &Lab, plant: &str, thread: &str) -> Result<()> {
    prepare(lab, &format!("{plant}_prepare"))?;
    let run = record(lab, &format!("{plant}_run"))?;
    run.check_disk_totals()?;
    run.check_planted("backend_wait", &format!("{thread} waited for CPU 2, behind culprit-"))
}

fn starved_card(lab: &Lab, vhost: &str, thread: &str) -> Result<()> {
    prepare(lab, &format!("one_vcpu; add_net 1 {vhost}; timed ping 10.1.1.1 5 0"))?;
    let run = record(lab, &format!("starve $({thread}) timed ping 10.1.1.1 100 1000"))?;
    run.check_planted("backend_wait", "waited for CPU 2, behind culprit-")?;
    // A reply that is back before its task has gone to sleep wakes nobody, and so has no task.
    let all = ask(lab, "io --worst 1000")?;
    let in_order = |operation: &str| {
        let is_it = |one: &&Value| {
            one["device"] == "eth1" && one["operation"] == operation && one["bytes"] == 50
        };
        let times =
            |one: &Value| (number(&one["start_ns"]), number(&one["start_ns"]) + number(&one["ns"]));
        let mut times: Vec<_> = list(&all["worst"]).iter().filter(is_it).map(times).collect();
        times.sort_by(|a, b| a.0.total_cmp(&b.0));
        times
    };
    let round_trips =
        in_order("send").into_iter().zip(in_order("receive")).map(|(out, back)| back.1 - out.0);
    run.check_totals(round_trips.zip(run.times.values().copied()))
}

fn several_queues(lab: &Lab) -> Result<()> {
    prepare(lab, "add_net 1 on 2; timed ping 10.1.1.1 5 0")?;
    let run = record(
        lab,
        r#"in_guest 1 "for cpu in 0 1; do taskset -c \$cpu lab-work ping 10.1.1.1 60 3000 & done; wait" >/dev/null"#,
    )?;
    let sent = lab.native.run("tracer report -i trace-vm1.dat | grep 'start_xmit.*dev=eth1'")?;
    ensure!(sent.contains("queue_mapping=0") && sent.contains("queue_mapping=1"), "{sent}");
    let all = ask(lab, "io")?;
    for direction in ["send", "receive"] {
        let row = row(&all, ("device", "eth1"), Some(direction));
        let count = number(&row["count"]);
        ensure!(row["host_device"] == "vtap1" && (120.0..125.0).contains(&count), "{}", run.text);
    }
    Ok(())
}

/// Nobody reads the tap of a VM that is paused, and then the tap is down.
fn drops(lab: &Lab) -> Result<()> {
    prepare(lab, "add_net 1 off; timed ping 10.1.1.1 2 0")?;
    let dropped = lab.run(
        "ip link set vtap1 qlen 8; cd /sys/class/net/vtap1/statistics; cat tx_dropped rx_dropped; cd /tmp
         tracer record --io sh -ec '. /opt/lab/helpers.sh; monitor 1 stop
           ping -q -c 30 -i 0.01 -W 1 10.1.1.2 || monitor 1 cont
           in_guest 1 ping -c 1 10.1.1.1; ip link set vtap1 down
           in_guest 1 ping -q -c 9 -i 0.01 -W 1 10.1.1.1 || true
           in_guest 1 ip link set eth1 down; cd /sys/class/net/vtap1/statistics
           cat tx_dropped rx_dropped >/tmp/after' >&2
         cp trace.dat /out/; cat after",
    )?;
    let answer = ask(lab, "io")?;
    let counters: Vec<u64> = dropped.lines().map(str::parse).collect::<Result<_, _>>()?;
    for (at, (direction, reason)) in
        [("receive", "FULL_RING"), ("send", "DEV_READY")].into_iter().enumerate()
    {
        let drops = &row(&answer, ("host_device", "vtap1"), Some(direction))["dropped"];
        let count = counters[at + 2] - counters[at];
        let expected = serde_json::json!([{"reason": reason, "count": count}]);
        ensure!(count >= 9 && *drops == expected, "{expected}: {answer}");
    }
    Ok(())
}

/// One request in a hundred is slow. On the host, each is `shift` sectors further on.
fn deep_queue(lab: &Lab, aio: &str, shift: u64) -> Result<()> {
    /// At this depth, every request takes about 20 ms in the lab. A kernel's longer timers are coarse.
    const SLOW: f64 = 220.0 * MILLISECOND;
    prepare(
        lab,
        &format!(
            "partly_slow_disk 220
             DRIVE=format=raw,cache=none,aio={aio},offset={} add_disk 1 /dev/dm-0 iothread",
            shift * 512
        ),
    )?;
    let run = record(lab, "timed disk /dev/vda 1000 depth=16 far=100")?;
    let is_within = |one: &Value| number(&one["ns"]) <= run.time_of(one);
    ensure!(run.requests().len() == 1000 && run.requests().iter().all(is_within), "{}", run.text);
    let sector = |request: &Value| request["sector"].as_u64().unwrap_or(0);
    let (worst, rest) = run.requests().split_at(10);
    let is_far = |one: &Value| sector(one) >= FAR && is_near(number(&one["ns"]), run.time_of(one));
    ensure!(worst.iter().all(is_far), "{}", run.text);
    ensure!(worst.iter().all(|one| is_near(time_in(one, "host_disk"), SLOW)), "{}", run.text);
    let is_slow_for_certain =
        |step: &Value| step["link"] == "certain" && number(&step["ns"]) > SLOW * 0.9;
    ensure!(
        !rest.iter().any(|one| steps(one, "host_disk").any(is_slow_for_certain)),
        "{}",
        run.text
    );
    let linked: Vec<_> =
        run.requests().iter().filter(|one| !one["host_sector"].is_null()).collect();
    for request in &linked {
        ensure!(request["host_sector"] == sector(request) + shift, "a wrong link: {request}");
    }
    ensure!((linked.len() == 1000) == (shift == 0), "{} links are certain", linked.len());
    let from_host = &list(&run.host_answer["worst"])[..10];
    ensure!(from_host.iter().all(|one| is_near(time_in(one, "host_disk"), SLOW)), "{from_host:?}");
    Ok(())
}

fn network_storage(lab: &Lab) -> Result<()> {
    prepare(
        lab,
        "host_disk; ip link set lo up
         spawn nbd /usr/local/bin/taskset -c 0 qemu-nbd -t -n -f raw -b 127.0.0.1 /dev/sda
         wait_for sh -c 'netstat -ltn | grep -q :10809'
         DRIVE=format=raw add_disk 1 nbd://127.0.0.1 iothread; timed disk /dev/vda 5; disk_delay 20",
    )?;
    let run = record(lab, "timed disk /dev/vda 40")?;
    run.check_disk_totals()?;
    let outside = &row(&run.answer, ("device", "vda"), None)["outside"];
    ensure!(outside == "the answer came over the network", "{}", run.text);
    let is_beyond =
        |one: &Value| time_in(one, "outside") >= PLANTED * 0.9 && time_in(one, "host_disk") == 0.0;
    ensure!(run.requests().iter().all(is_beyond), "{}", run.text);
    let findings = ask(lab, "why -i trace.dat")?["findings"].clone();
    ensure!(
        findings[0]["cause"] == "unknown" && findings[0]["culprit"]["subject"] == "softirq NET_RX",
        "{findings}"
    );
    Ok(())
}

fn vhost_user(lab: &Lab) -> Result<()> {
    prepare(lab, "host_disk")?;
    lab.run(
        ". /opt/lab/plants.sh
         spawn daemon /usr/local/bin/taskset -c 0 qemu-storage-daemon \
           --blockdev host_device,node-name=disk,filename=/dev/sda,cache.direct=on,aio=native \
           --export vhost-user-blk,id=disk,node-name=disk,writable=on,addr.type=unix,addr.path=/run/disk
         wait_for test -S /run/disk
         start_guest 2 1 -object memory-backend-memfd,id=ram,size=384M,share=on -M memory-backend=ram \
           -chardev socket,id=disk,path=/run/disk -device vhost-user-blk-pci,chardev=disk,num-queues=1
         guest_modules 2 virtio; wait_for in_guest 2 test -b /dev/vda; start_agent 2; disk_delay 20
         taskset -c 0 tracer why vm2 -- sh -ec '. /opt/lab/helpers.sh; in_guest 2 lab-work disk /dev/vda 30'
         cp why*.dat /out/",
    )?;
    let answer = ask(lab, "io why.dat --task lab-work --worst 30")?;
    let disk = row(&answer, ("device", "vda"), None);
    let outside = median(list(&answer["worst"]).iter().map(|one| time_in(one, "outside")));
    let is_named = disk["outside"].to_string().starts_with("\"qemu-storage-da");
    // That includes the daemon's own work.
    let has_the_delay = (PLANTED..PLANTED * 1.5).contains(&outside);
    ensure!(disk["count"] == 30 && is_named && has_the_delay, "{outside}: {disk}");
    let first = &ask(lab, "why -i why.dat --vm vm2")?["findings"][0];
    ensure!(
        first["cause"] == "unknown" && first["culprit"]["comm"] == "qemu-storage-da",
        "{first}"
    );
    Ok(())
}

/// The main loop waits to open a FIFO, so no doorbell wakes it. There is no agent.
fn stuck_main_loop(lab: &Lab) -> Result<()> {
    plants::install(lab)?;
    let longest = lab.run(
        r#". /opt/lab/plants.sh; settle; { host_disk; add_disk 1 /dev/sda; timed disk /dev/vda 5; } >&2
         mkfifo late
         taskset -c 0 tracer why -- sh -ec '. /opt/lab/plants.sh; timed disk /dev/vda 1500 & sleep 0.5
           monitor 1 "pmemsave 0 1 \"/tmp/late\"" & sleep 0.6; cat late >/dev/null; wait' >&2
         cp why.dat /out/; sort -nk 2 times | tail -n 1 | cut -d' ' -f2"#,
    )?;
    let first = &ask(lab, "why -i why.dat")?["findings"][0];
    ensure!(
        first["cause"] == "disk.backend"
            && first["culprit"]["subject"] == "main loop"
            && first["evidence"][0].to_string().contains("fifo_open")
            && is_near(number(&first["worst_ns"]), longest.trim().parse()?),
        "{longest}: {first}"
    );
    Ok(())
}

/// Version 1 of cgroups.
fn blkio_throttle(lab: &Lab) -> Result<()> {
    prepare(
        lab,
        "host_disk; add_disk 1 /dev/sda iothread; timed disk /dev/vda 5
         mkdir /run/blkio; mount -t cgroup -o blkio none /run/blkio; mkdir /run/blkio/old
         echo 8:0 40 >/run/blkio/old/blkio.throttle.read_iops_device; cat /run/vm1.pid >/run/blkio/old/cgroup.procs",
    )?;
    record(lab, "timed disk /dev/vda 40")?.check_disk_totals()?;
    let first = &ask(lab, "why -i trace.dat")?["findings"][0];
    let evidence = "/old has blkio.throttle.read_iops_device 8:0 40";
    ensure!(first["cause"] == "disk.limit" && first["evidence"][1] == evidence, "{first}");
    Ok(())
}

/// A stock agent records what `--io` asks of it, and a stock host takes our agent's names of disks.
fn stock_peers(lab: &Lab) -> Result<()> {
    prepare(lab, "slow_disk_prepare")?;
    let text = lab.run(
        ". /opt/lab/plants.sh
         in_guest 1 'signal agent TERM; await agent || true' >&2; start_agent 1 tracer agent --no-auth >&2
         knowing_vm1 trace-cmd record -e sched -A 3 --name vm1 -e block -- \\
           sh -c '. /opt/lab/plants.sh; timed disk /dev/vda 5' >&2
         trace-cmd report trace-vm1.dat
         in_guest 1 'signal agent TERM; await agent || true' >&2; start_agent 1 trace-cmd agent >&2",
    )?;
    ensure!(text.matches("block_rq_complete").count() == 5, "{text}");
    record(lab, "timed disk /dev/vda 20")?.check_planted("host_disk", "sda")
}
