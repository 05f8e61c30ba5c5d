//! A host whose kernel does not trust its TSC.

use anyhow::Result;
use serde_json::Value;
use xtask::lab::Lab;

use crate::harness::Case;
use crate::support::expect;

pub(crate) fn cases() -> Vec<Case> {
    vec![Case::lab("recording", recording).unstable_tsc().full()]
}

fn recording(lab: &Lab) -> Result<()> {
    let guest = || -> Result<Value> {
        lab.run("cp trace*.dat /out/")?;
        let check = lab.native.sh("tracer check --json trace.dat")?;
        Ok(serde_json::from_str::<Value>(&check.stdout)?["guests"][0].clone())
    };
    let recorded = lab.sh("start_agent 1; tracer record -A vm1 sleep 2")?;
    expect(&recorded, 0, &["the TSC is unstable", "the clock mono"])?;
    // This method is not exact, so an event at the very edge of a window may fall outside.
    let verdict = guest()?;
    let count = |field: &str| verdict[field].as_u64().unwrap_or(0);
    assert_eq!(verdict["method"], "cpuid");
    assert!(count("judged") > 100 && count("outside") * 100 < count("judged"), "{verdict}");
    for file in ["trace.dat", "trace-vm1.dat"] {
        let clock = lab.native.run(&format!("trace-cmd dump --options -i {file}"))?;
        assert!(clock.contains("[mono]"), "{clock}");
    }

    expect(&lab.sh("tracer record -C x86-tsc -A vm1 sleep 1")?, 0, &["may be wrong"])?;
    assert_ne!(guest()?["method"], "kvm");
    let refusal = lab.sh("tracer record --tsync kvm -A vm1 true")?;
    expect(&refusal, 1, &["--tsync kvm", "the TSC is unstable"])
}
