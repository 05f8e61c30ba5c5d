//! Pages and tables of made-up recordings.

use std::fs::{self, File};

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::RowAccessor;

use super::{Folder, TableFormat, write_page};
use crate::analysis::why::Focus;
use crate::base::ids::{Pid, VcpuId, VmIndex};
use crate::base::time::Timestamp;
use crate::files::{Destination, Inputs};
use crate::format::dat::FileOption;
use crate::format::private::stacks::{SleepStacks, StackFrame, ThreadStacks};
use crate::format::private::tasks::HostTasks;
use crate::format::private::vms::{HostVcpu, HostVm, HostVms};
use crate::format::private::wall_clock::WallClock;
use crate::model::AnalysisScope;
use crate::model::fixture::{self, cgroup};

/// These tasks take the CPU of the vCPU 100 in turn, each for so many microseconds.
fn taken_by(tasks: impl IntoIterator<Item = String>, time: u64) -> String {
    let mut script = String::from("1000 0 100 kvm_entry 0\n");
    for (turn, task) in (1..).zip(tasks) {
        let (from, pid) = (1000 + turn * (time + 10), task.split('=').next().unwrap());
        script +=
            &format!("{from} 0 100 kvm_exit 1\n{} 0 100 sched_switch 100 256 {task}\n", from + 1);
        script += &format!(
            "{} 0 {pid} sched_switch {task} 1 100\n{} 0 100 kvm_entry 0\n",
            from + 1 + time,
            from + 2 + time
        );
    }
    script
}

fn page(scope: &AnalysisScope<'_>) -> String {
    page_about(scope, Focus::Vms)
}

fn page_about(scope: &AnalysisScope<'_>, focus: Focus) -> String {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("page.html");
    write_page(scope, focus, &Destination::new(&path, &Inputs::default()).unwrap(), &|_| {})
        .unwrap();
    fs::read_to_string(path).unwrap()
}

#[test]
fn a_name_cannot_end_the_pages_script() {
    let host = taken_by(["7=</script".into(), "8=<!--".into()], 90_000);
    let options =
        fixture::host_options_with(|vm, _| vm.name = "</title><script>alert(1)</script>".into());
    let recording = fixture::open([fixture::file(&host, options[2..].into())]);
    let page = page(&fixture::scope(&recording));
    assert!(page.contains(r"behind \u003c/script-7") && page.contains("&lt;/title&gt;"));
    let count = |tag| page.matches(tag).count();
    assert_eq!(["<script", "</script", "</title", "<!--"].map(count), [3, 3, 1, 0]);
}

#[test]
fn a_page_stays_small_and_draws_each_finding() {
    // 60 stalls of 100 ms, during which another CPU switches 300,000 times among 5,000 tasks.
    let mut host = taken_by((200..260).map(|pid| pid.to_string()), 100_000);
    for turn in 0..300_000u64 {
        let [prev, next] = [turn, turn + 1].map(|turn| 1000 + turn % 5000);
        host += &format!("{} 1 {prev} sched_switch {prev} 1 {next}\n", 1000 + 21 * turn);
    }
    let recording = fixture::open([fixture::file(&host, fixture::host_options())]);
    let page = page(&fixture::scope(&recording));
    assert!(page.len() < 5_000_000, "{}", page.len());
    assert!(page.contains("The page has 40 of 60 findings"));
    assert_eq!(page.matches(r#""title":"web/0 lost 100 ms""#).count(), 40);
}

#[test]
fn a_redacted_page_has_no_trace_of_another_tenant() {
    let vm = |name: &str, pid: i32| HostVm {
        name: name.into(),
        pid: Pid(pid),
        vcpus: vec![HostVcpu { id: VcpuId(0), thread: Some(Pid(pid + 1)) }],
        ..HostVm::default()
    };
    let cgroups = vec![
        cgroup(1, "/", &[]),
        cgroup(2, "/pods/wile/libvirt/emulator", &[199, 200]),
        cgroup(3, "/pods/wile/sidecar", &[7]),
        cgroup(4, "/jobs/for-coyote", &[8, 9]),
    ];
    let stacks = SleepStacks {
        shortest_ns: 1000,
        stacks: vec![vec![StackFrame::ReturnAddress(0xffff_ffff_8123_4567)]],
        threads: vec![ThreadStacks { tid: Pid(100), changes: vec![(Timestamp(0), Some(0))] }],
        ..SleepStacks::default()
    };
    let options = vec![
        FileOption::private(&HostVms { vms: vec![vm("web", 99), vm("Acme-database", 199)] }),
        FileOption::private(&HostTasks { probed: true, cgroups, ..HostTasks::default() }),
        FileOption::private(&stacks),
        FileOption::Uname("Linux rack7 6.12 x86_64".into()),
    ];
    let tasks = ["200=roadrun", "199=anvil", "7=rocket", "8=cp-acme", "9=backup"];
    let host = taken_by(tasks.map(String::from), 90_000)
        + "700000 0 100 kvm_exit 48\n700001 0 100 sched_switch 100 2 0\n900000 0 0 sched_waking 100 0\n\
           900001 0 0 sched_switch 0 0 100\n900002 0 100 kvm_entry 0";
    let mut bytes = fixture::file(&host, options);
    // Without symbols, a stack has addresses.
    let symbols = bytes.windows(19).position(|text| text == b"1000 T native_cpuid").unwrap();
    bytes[symbols..][..101]
        .iter_mut()
        .filter(|byte| byte.is_ascii_digit())
        .for_each(|digit| *digit = b'0');
    let recording = fixture::open([bytes]);
    let mut scope = fixture::scope(&recording);
    assert!(scope.clone().redact().is_err());
    scope.vms.push(VmIndex(0));
    let plain = page(&scope).to_lowercase();
    scope.redact().unwrap();
    let redacted = page(&scope).to_lowercase();
    for secret in ["acme", "anvil", "rocket", "wile", "coyote", "81234567", "rack7"] {
        assert!(plain.contains(secret) && !redacted.contains(secret), "{secret}");
    }
    assert!(["other-1/0", "behind backup-9", "web/0"].iter().all(|kept| redacted.contains(kept)));
}

#[test]
fn a_table_keeps_its_rows_across_batches_and_its_host_in_its_folder() {
    const TURNS: u64 = 30_000;
    let taker = |turn: u64| 1000 + turn % 700;
    let host = taken_by((0..TURNS).map(|turn| taker(turn).to_string()), 50);
    let clock = WallClock { clock: Timestamp(1_000_000), unix_ns: 1_700_000_000_000_000_000 };
    let own =
        vec![FileOption::Uname("Linux ../a b 6.12 x86_64".into()), FileOption::private(&clock)];
    let recording = fixture::open([fixture::file(&host, [fixture::host_options(), own].concat())]);
    let folder = tempfile::tempdir().unwrap();
    let tables = Folder::open(folder.path(), TableFormat::Parquet, false).unwrap();
    let (_, report) = tables.add(&fixture::scope(&recording), &|_| {}).unwrap();

    let path = format!("vcpu_states/host=..%2Fa%20b/day=2023-11-14/{}.parquet", report.recording);
    let file = SerializedFileReader::new(File::open(folder.path().join(path)).unwrap()).unwrap();
    assert!(file.num_row_groups() > 1);
    let rows = file.get_row_iter(None).unwrap().map(Result::unwrap);
    let waits = rows.filter(|row| row.get_string(4).unwrap() == "steal").map(|row| {
        let (start, end) = (row.get_long(5).unwrap(), row.get_long(6).unwrap());
        assert_eq!(
            row.get_timestamp_micros(1).unwrap(),
            1_700_000_000_000_000 + start / 1000 - 1000
        );
        assert!(row.get_string(0).unwrap() == "../a b" && row.get_string(9).is_err());
        (end - start, row.get_string(8).unwrap().clone())
    });
    assert!(waits.eq((0..TURNS).map(|turn| (50_000, format!("t{0}-{0}", taker(turn))))));
}

#[test]
fn a_page_about_spans_draws_them_and_their_stalls() {
    let host = taken_by(["7=hog".into()], 90_000) + "300000 0 100 kvm_exit 1";
    let guest = "2000 0 0 sched_switch 0 0 5\n3000 0 5 print B|5|ask\n200000 0 5 print E|5";
    let recording = fixture::pair(&host, guest);
    let page = page_about(&fixture::scope(&recording), Focus::Spans("ask".parse().unwrap(), 3));
    for title in ["ask took 197 ms in t5-5 of web", "web/0 lost 90.0 ms"] {
        assert!(page.contains(&format!(r#""title":"{title}""#)), "{title}");
    }
}
