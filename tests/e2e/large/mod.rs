//! Hosts and files of production size, and what a recording leaves alone there.

mod files;
mod recording;

use xtask::lab::Kernel;

use crate::harness::Case;

pub(crate) fn cases() -> Vec<Case> {
    let with_old = [Kernel::V6_12, Kernel::V5_10];
    vec![
        Case::native("stretches", files::stretches),
        Case::native("over_four_gibibytes", files::over_four_gibibytes).full(),
        Case::lab("real_stretches", files::real_stretches).full(),
        Case::lab("other_vms", recording::other_vms).kernels(&with_old),
        Case::lab("new_vcpu", recording::new_vcpu).full(),
        Case::lab("rings", recording::rings).kernels(&with_old).clean(),
        Case::lab("undoing", recording::undoing).kernels(&with_old).full(),
        Case::lab("many_tasks", recording::many_tasks).full(),
        Case::lab("fifty_in_a_row", recording::fifty_in_a_row).guests(2).full(),
        Case::lab("many_cpus", recording::many_cpus).kernels(&[Kernel::V6_1]).cpus(16).full(),
    ]
}
