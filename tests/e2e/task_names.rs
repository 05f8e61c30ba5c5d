//! Recorders that share the kernel's table of task names.

use anyhow::Result;
use xtask::lab::Lab;

use crate::harness::Case;
use crate::support::{CTRL_C, begin, end, expect, stock_report};

pub(crate) fn cases() -> Vec<Case> {
    vec![Case::lab("second_recorder", second_recorder).all_kernels().full()]
}

/// A second recorder, ours or trace-cmd, outlasts the one that has enlarged the table of names.
fn second_recorder(lab: &Lab) -> Result<()> {
    const SIZE: &str = "/sys/kernel/tracing/saved_cmdlines_size";
    const EVENT: &str = xtask::lab::marks::EVENT;
    let small = lab.run(&format!("echo 100 >{SIZE}; cat {SIZE}"))?;
    for second in ["tracer record --flight", "trace-cmd record"] {
        begin(lab, "-e sched_process_exec")?;
        lab.run(&format!(
            "rm -f on go
             spawn second {second} -o second.dat -B second -e {EVENT} -e sched_switch \
               marker touch on await go storm 2 300
             wait_for test -e on; marker storm 1 5"
        ))?;
        let refusal = lab.sh("tracer record --cmdlines-size 50 -B third -e irq true")?;
        expect(&refusal, 1, &["--cmdlines-size", "another tracer"])?;
        expect(&end(lab, CTRL_C)?, 0, &[])?;
        lab.run("touch go; await second")?;
        let report = stock_report(lab, &["second.dat"])?;
        let marks: Vec<_> = report.lines().filter(|line| line.contains("fadvise")).collect();
        let named = marks.iter().filter(|line| line.contains(" marker-")).count();
        assert_eq!((marks.len(), named), (305, 305), "{second}");
        if second.starts_with("trace-cmd") {
            lab.run("tracer reset")?;
        }
        assert_eq!(lab.run(&format!("cat {SIZE}"))?, small);
    }
    Ok(())
}
