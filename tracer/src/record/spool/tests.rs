use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;
use crate::base::time::Timestamp;
use crate::format::dat::{FileOption, Metadata};
use crate::format::page::{Builder, Lost};
use crate::record::store::{BufferInfo, HOST};

const PAGE: usize = 4096;

fn plan(directory: &Path) -> Plan {
    Plan { output: directory.join("trace.dat"), ..Plan::default() }
}

/// One sub-buffer for each time, with one event in it.
fn pages(times: impl IntoIterator<Item = u64>, lost: Option<u64>) -> Vec<u8> {
    let (mut builder, mut out) = (Builder::new(Metadata::default().layout(), PAGE), Vec::new());
    for time in times {
        builder.push(&mut out, Timestamp(time), lost.map(|n| Lost { count: Some(n) }), &[1; 8]);
        builder.flush(&mut out);
    }
    out
}

fn fill(plan: &Plan, data: &[u8]) -> Spool {
    let spool = Spool::create(plan).unwrap();
    let options = vec![FileOption::TraceClock("[mono]".into())];
    let head = Box::new(Head { cpus: 2, options, ..Head::default() });
    let buffer = BufferInfo { name: String::new(), clock: "mono".into(), page_size: PAGE as u32 };
    spool.put(HOST, StorePart::Head(head, vec![buffer])).unwrap();
    spool.sink(HOST, 0, Cpu(1), PAGE).unwrap().put(data).unwrap();
    spool
}

fn finish(spool: &Spool, output: &Path) -> Summary {
    spool.finish(output, &|_, _| {}).unwrap().summaries.remove(0)
}

#[test]
fn whole_sub_buffers_survive_a_torn_and_a_malformed_one() {
    let directory = tempfile::tempdir().unwrap();
    let plan = plan(directory.path());
    let data =
        [pages([1], None), vec![0xff; PAGE], pages([2], Some(7)), pages([3], None)[..99].into()];
    fs::write(&plan.output, "older").unwrap();
    let summary = finish(&fill(&plan, &data.concat()), &plan.output);
    assert_eq!(summary.events, 2);
    assert_eq!(summary.lost, [((String::new(), Cpu(1)), 7)].into());
    assert_eq!(fs::metadata(&plan.output).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read(directory.path().join("trace.dat.old")).unwrap(), b"older");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 2);
}

#[test]
fn a_cap_keeps_the_newest() {
    let directory = tempfile::tempdir().unwrap();
    let plan = Plan { cap: Some(8 * PAGE as u64), ..plan(directory.path()) };
    let summary = finish(&fill(&plan, &pages(1..=22, None)), &plan.output);
    assert_eq!((summary.events, summary.reach.unwrap().as_nanos()), (6, 22 - 17));
}

#[test]
fn an_abandoned_spool_is_kept_and_can_be_restored() {
    let directory = tempfile::tempdir().unwrap();
    let plan = plan(directory.path());
    let first = fill(&plan, &pages(1..=3, None));
    let path = first.path.clone();
    assert!(Spool::open(&path).err().unwrap().to_string().contains("still using"));
    // A child of another test may hold a copy of the descriptor for a moment.
    first._lock.unlock().unwrap();
    drop(first);
    assert_eq!(finish(&fill(&plan, &pages([1], None)), &plan.output).events, 1);

    let spool = Spool::open(&path).unwrap();
    let error = spool.finish(Path::new("/no/such/place"), &|_, _| {}).err().unwrap();
    assert!(error.to_string().contains("tracer restore"), "{error}");
    assert_eq!(Spool::list(directory.path()), [(path, plan.output.clone())]);
    assert_eq!(finish(&spool, &plan.output).events, 3);
    assert!(Spool::list(directory.path()).is_empty());
}

#[test]
fn symlinks_lead_nowhere() {
    let (directory, victim) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (plan, secret) = (plan(directory.path()), victim.path().join("secret"));
    fs::write(&secret, "mine").unwrap();
    symlink(victim.path(), directory.path().join("trace.dat.spool")).unwrap();
    symlink(&secret, &plan.output).unwrap();
    let spool = fill(&plan, &pages([1], None));
    for name in ["0-file", "new-0-remark"] {
        symlink(&secret, spool.path.join(name)).unwrap();
    }
    spool.put(HOST, StorePart::Remark("text".into())).unwrap();
    assert_eq!(finish(&spool, &plan.output).events, 1);
    assert_eq!(fs::read(&secret).unwrap(), b"mine");
    assert_eq!(fs::read_dir(victim.path()).unwrap().count(), 1);
}
